"""The rule for all that keys share."""

from hypothesis import given
from hypothesis import strategies as st

from gateway.quota import Quota

LIMIT = 100_000
KEYS = st.integers(2, 10)
ASKS = st.lists(st.tuples(st.integers(1, 9), st.integers(1, LIMIT)), max_size=60)


def after(asks, keys):
    """Key 0 has asked for nothing."""
    quota = Quota(LIMIT, lambda: keys)
    for key, amount in asks:
        while amount and key < keys:  # it takes all that it can get
            if quota.has_room(key, amount):
                quota.add(key, amount)
            amount //= 2
    return quota


@given(ASKS, KEYS)
def test_the_limit_holds_and_a_light_key_always_has_room(asks, keys):
    quota, reserve = after(asks, keys), LIMIT // 10 // keys
    assert quota.total + reserve <= LIMIT + keys
    assert quota.has_room(0, reserve)


@given(ASKS, KEYS, st.integers(1, LIMIT))
def test_the_heavier_key_is_refused_first(asks, keys, amount):
    quota = after(asks, keys)
    answers = [
        quota.has_room(key, amount) for key in sorted(range(keys), key=quota.held.__getitem__)
    ]
    assert answers == sorted(answers, reverse=True)


def test_a_key_that_has_passed_the_limit_takes_no_more_from_others_than_its_share():
    quota = Quota(LIMIT, lambda: 2)
    quota.add("heavy", 5 * LIMIT)
    assert (quota.has_room("light", 13_000), quota.has_room("light", 15_000)) == (True, False)
    assert not quota.has_room("heavy", 1)


def test_an_only_key_may_have_it_all():
    assert [Quota(LIMIT, lambda n=n: n).most_for_one() for n in (1, 2)] == [LIMIT, 85_000]
