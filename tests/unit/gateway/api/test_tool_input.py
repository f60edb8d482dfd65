import json

from hypothesis import given
from hypothesis import strategies as st

from gateway.api.dialects.anthropic.tool_input import InputStream

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e99, 1e99) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)
OBJECTS = st.builds(
    json.dumps,
    st.dictionaries(st.text(max_size=3), VALUES, max_size=3),
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 1]),
)


def streamed(text, size):
    stream = InputStream()
    pieces = [stream.push(text[start : start + size]) for start in range(0, len(text), size)]
    return "".join(pieces), stream.close(text)


@given(OBJECTS, st.integers(1, 9))
def test_an_object_arrives_as_it_was_written_and_before_its_end(text, size):
    early, rest = streamed(text, size)
    assert json.loads(early + rest) == json.loads(text)
    assert rest.strip() in ("}", "{}")


@given(OBJECTS, st.data(), st.text('{}[]",:\\u0 n\n', max_size=3), st.integers(1, 9))
def test_anything_else_ends_as_an_object_that_no_tool_can_act_on(text, data, junk, size):
    cut = data.draw(st.integers(1, len(text)))
    text = text[:cut] + junk + data.draw(st.sampled_from(["", text[cut:]]))
    got = json.loads("".join(streamed(text, size)))
    if "INVALID_JSON" in got:
        assert got.pop("INVALID_JSON") == text
        assert set(got.values()) <= {None}
    else:
        assert got == json.loads(text)
