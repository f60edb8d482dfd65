"""From tokens to bytes, with no sockets: however tokens fall into steps and writes."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_worker.engines.protocol import Sampled
from engine_worker.processing.attempt import GenerationAttempt
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from gateway.api.dialects.openai.completions import CompletionEncoder, CompletionRequest
from gateway.config.load import load_config
from gateway.scheduler.events import Delta, merge
from shared.sampling import Sampling
from shared.wire import PreparedRequest, Run
from tests.support.model_worker import QUEUE_CONTEXT
from tests.support.smollm import BYTE_F0, END, KIWI, VOCABULARY

SETTINGS = load_config([]).models[0].requests
PHRASES = st.lists(st.sampled_from(["ki", "wi", " ", "🦉", "é", "\n"]), min_size=1, max_size=3).map(
    "".join
)


@pytest.fixture(scope="module")
def text_engine(tokenizer):
    ends = frozenset({END})
    return SimpleNamespace(
        tokenizer=wrap_tokenizer(tokenizer, VOCABULARY, ends),
        capabilities=SimpleNamespace(eos_token_ids=ends),
        parser=lambda prepared: None,
    )


def in_groups(items, sizes):
    while items:
        size = sizes.draw(st.integers(1, 4))
        yield items[:size]
        items = items[size:]


@given(
    words=st.lists(PHRASES | st.sampled_from([KIWI, BYTE_F0, 1]), min_size=1, max_size=10),
    stops=st.lists(PHRASES, max_size=3),
    sizes=st.data(),
)
def test_streamed_text_equals_unstreamed_and_no_stop_leaks(text_engine, words, stops, sizes):
    encode = text_engine.tokenizer.encode
    tokens = [
        t for word in words for t in (encode(word, False) if isinstance(word, str) else [word])
    ]
    prepared = PreparedRequest([KIWI], Sampling(stop=stops), len(tokens))

    def outputs(steps):
        sequence, made = GenerationAttempt(Run(0, 1, prepared), text_engine), []
        for step in steps:
            made.append(sequence.advance(Sampled(0, step)))
            if made[-1].finish:
                return made
        raise AssertionError("the budget did not end it")

    def encoder():
        generation = SimpleNamespace(
            queue_context=QUEUE_CONTEXT,
            is_buffered=False,
            choices_per_prompt=1,
            prompt_tokens=1,
            prepared_for=lambda _: prepared,
        )
        return CompletionEncoder(generation, CompletionRequest(prompt=""), SETTINGS, "id", "model")

    [whole] = json.loads(encoder().whole([Delta(0, merge(outputs([tokens])))]))["choices"]
    streaming = encoder()
    writes = in_groups(outputs(in_groups(tokens, sizes)), sizes)
    stream = b"".join(streaming.chunks([Delta(0, merge(write))]) for write in writes)
    parts = [json.loads(event[6:])["choices"][0] for event in stream.split(b"\n\n")[:-1]]
    assert {**parts[-1], "text": "".join(part["text"] for part in parts)} == whole
    assert not any(stop in whole["text"] for stop in stops)
    assert text_engine.tokenizer.decode(tokens).startswith(
        whole["text"] + (whole["stop_reason"] or "")
    )
