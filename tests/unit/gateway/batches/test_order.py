"""The order in which a batch's rows run."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from gateway.batches.input import Row, scratch_database
from gateway.batches.order import ENTRY, PIECE_BYTES, OrderPlanner
from gateway.storage.schema import Place


def planned(bodies):
    """The rows' indexes, or nothing if they are to run as they are."""
    with scratch_database() as scratch:
        planner, order = OrderPlanner(scratch, lambda: None), io.BytesIO()
        for index, body in enumerate(bodies):
            planner.add(Place(index + 1, 10 * index), Row("a", Raw(json.dumps(body).encode())))
        planner.write(order)
    entries = list(ENTRY.iter_unpack(order.getvalue()))
    assert all(offset == 10 * (line - 1) for line, offset in entries)
    return [line - 1 for line, _ in entries]


def long(name, pieces=2):
    return name * PIECE_BYTES * pieces


def test_a_group_runs_where_its_first_row_is_and_other_rows_keep_their_places():
    prompts = ["short", long("b") + "1", long("x"), long("a") + "2", long("b") + "3", "", long("a")]
    assert planned({"prompt": prompt} for prompt in prompts) == [0, 1, 4, 2, 3, 6, 5]


@pytest.mark.parametrize(
    "prompts",
    [
        ["a", "b", "a"],
        [long("c"), long("a"), long("b")],
        [long("s") + long(name) for name in "cab"],
        [long("b"), long("b"), long("a"), long("a")],
    ],
    ids=["short", "unshared", "one system prompt", "grouped already"],
)
def test_no_order_is_stored_if_the_files_own_is_as_good(prompts):
    assert planned({"prompt": prompt} for prompt in prompts) == []


@pytest.mark.parametrize(
    "body",
    [
        lambda text: {"max_tokens": len(text), "messages": [{"role": "user", "content": text}]},
        lambda text: {"input": "Why?", "instructions": text},
        lambda text: {"messages": [{"role": "user", "content": text[-1]}], "system": text},
        lambda text: {"documents": [text[-1]], "query": text},
        lambda text: {"prompt_token_ids": list(text.encode())},
    ],
)
def test_every_route_is_read_in_the_models_order_and_not_the_files(body):
    texts = [long("a") + "1", long("b") + "22", long("a") + "333"]
    assert planned(map(body, texts)) == [0, 2, 1]


def test_rows_for_different_models_share_nothing():
    assert planned({"prompt": long("a"), "model": model} for model in "xyx") == [0, 2, 1]


@given(st.lists(st.text("abc", max_size=4), max_size=30))
def test_each_row_runs_once_and_those_with_any_one_prefix_run_together(names):
    bodies = [{"prompt": "".join(long(part, 1) for part in name)} for name in names]
    for body in bodies:
        body["prompt"] = body["prompt"][1:] + "?"  # the opening quote is part of the first piece
    order = planned(bodies) or list(range(len(names)))
    assert sorted(order) == list(range(len(names)))
    for prefix in {name[:length] for name in names for length in range(1, len(name) + 1)}:
        places = [place for place, index in enumerate(order) if names[index].startswith(prefix)]
        assert places == list(range(places[0], places[-1] + 1))
