import pytest

from shared.errors import RequestError
from tests.support.model_worker import tenant_with


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def wait(tenant):
    """The seconds that a request is told to wait, or 0 if it is let in."""
    try:
        tenant.require_allowance()
    except RequestError as error:
        return error.failure.retry_after
    tenant.open_request()
    return 0


def test_requests_come_back_evenly_and_no_more_than_a_minutes_are_saved():
    tenant = tenant_with(requests_per_minute=3, clock=(clock := Clock()))
    assert [wait(tenant) for _ in range(5)] == [0, 0, 0, 20, 20]
    clock.now += 20
    assert [wait(tenant) for _ in range(2)] == [0, 20]
    clock.now += 3600
    assert [wait(tenant) for _ in range(4)] == [0, 0, 0, 20]


@pytest.mark.parametrize("spent_on", ["prompt_tokens", "generated_tokens"])
def test_a_long_answer_is_a_debt_to_wait_off(spent_on):
    tenant = tenant_with(tokens_per_minute=60, clock=(clock := Clock()))
    assert wait(tenant) == 0
    setattr(tenant, spent_on, 160)
    assert wait(tenant) == 101
    clock.now += 101
    assert wait(tenant) == 0


def test_a_request_that_ends_makes_room_for_another():
    tenant = tenant_with(max_concurrent_requests=2)
    assert [wait(tenant) for _ in range(3)] == [0, 0, 1]
    tenant.close_request()
    assert [wait(tenant) for _ in range(2)] == [0, 1]


def test_batches_leave_half_of_a_minutes_allowance_to_live_requests():
    tenant = tenant_with(tokens_per_minute=600, clock=(clock := Clock()))
    assert (tenant.has_half_to_spare(300), tenant.has_half_to_spare(301)) == (True, False)
    tenant.generated_tokens += 400
    assert (tenant.has_half_to_spare(0), wait(tenant)) == (False, 0)
    clock.now += 10
    assert tenant.has_half_to_spare(0)
