"""Logprobs and `echo` on both engines."""

import pytest
import torch

from tests.support.asking import HELLO, ask, ask_streamed, ask_whole
from tests.support.smollm import BYTE_F0, KIWI, force

PROMPT = [11977, 3187, 47603, 3187]


def true_logprobs(reference, ids):
    """Row i scores token i + 1."""
    with torch.inference_mode():
        return reference(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(server, reference, tokenizer, max_tokens):
    answer = ask(
        server, prompt=[PROMPT], echo=True, logprobs=2, max_tokens=max_tokens, **force(KIWI)
    )
    ids, logprobs = PROMPT + [KIWI] * max_tokens, answer.only.logprobs
    assert (answer.only.text, answer.only.finish_reason) == (tokenizer.decode(ids), "length")
    assert answer.usage["completion_tokens"] == max_tokens
    assert [len(values) for values in logprobs.values()] == [len(ids)] * 4
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for place, row in enumerate(true_logprobs(reference, ids)[:-1], 1):
        wanted = {*row.topk(2).indices.tolist(), ids[place]}
        expected = {tokenizer.decode([token]): row[token].item() for token in wanted}
        assert logprobs["top_logprobs"][place] == pytest.approx(expected, abs=1e-3)
        assert logprobs["token_logprobs"][place] == pytest.approx(row[ids[place]].item(), abs=1e-3)


def test_a_prompt_that_takes_several_steps_is_scored_whole(server, reference, tokenizer):
    ids = tokenizer.encode(" ".join(f"{n} fish" for n in range(150)))
    assert len(ids) > 600
    answer = ask_whole(server, prompt=ids, echo=True, logprobs=0, max_tokens=0)
    expected = true_logprobs(reference, ids)[:-1].gather(1, torch.tensor(ids[1:])[:, None])
    assert answer.only.logprobs["token_logprobs"][1:] == pytest.approx(
        expected[:, 0].tolist(), abs=1e-3
    )


def test_offsets_point_into_the_text(server):
    choice = ask(server, prompt="Snow 雪 and owl 🦉 or", echo=True, logprobs=1, max_tokens=3).only
    tokens, offsets = choice.logprobs["tokens"], choice.logprobs["text_offset"]
    assert offsets == sorted(offsets)
    assert any(token.startswith("bytes:") for token in tokens)
    for token, offset in zip(tokens, offsets, strict=True):
        assert token.startswith("bytes:") or choice.text[offset:].startswith(token)


def test_echo_without_logprobs(server):
    assert (
        ask(server, prompt=["A", "B"], echo=True, max_tokens=1, **force(KIWI)).choices[1].text
        == "B kiwi"
    )
    assert ask(server, prompt="A", max_tokens=0).only.text == ""
    assert ask(server, prompt=[KIWI], echo=True, logprobs=1, max_tokens=0).only.logprobs[
        "tokens"
    ] == [" kiwi"]


def test_the_chat_shape(server, reference, tokenizer):
    answer = ask(server, logprobs=True, top_logprobs=3, max_tokens=5, return_token_ids=True)
    prompt = answer.payloads[0]["prompt_token_ids"]
    assert prompt == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    rows = true_logprobs(reference, prompt + answer.only.token_ids)[len(prompt) - 1 : -1]
    entries = answer.only.logprobs["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == answer.only.text
    for entry, row in zip(entries, rows, strict=True):
        top = row.topk(3)
        assert [e["token"] for e in entry["top_logprobs"]] == [
            tokenizer.decode([t]) for t in top.indices
        ]
        assert [e["logprob"] for e in entry["top_logprobs"]] == pytest.approx(
            top.values.tolist(), abs=1e-3
        )
        assert entry["logprob"] == entry["top_logprobs"][0]["logprob"]


def test_part_of_a_character_keeps_its_bytes(server):
    [entry] = ask(server, logprobs=True, max_tokens=1, **force(BYTE_F0)).only.logprobs["content"]
    assert (entry["token"], entry["bytes"]) == (r"bytes:\xf0", [0xF0])


def test_zero_is_a_value(server):
    options = {"max_tokens": 1, "return_tokens_as_token_ids": True, **force(KIWI)}
    [top] = ask(server, prompt="A", logprobs=0, **options).only.logprobs["top_logprobs"]
    assert list(top) == [f"token_id:{KIWI}"]
    [entry] = ask(server, logprobs=True, top_logprobs=0, **options).only.logprobs["content"]
    assert entry["top_logprobs"] == []


@pytest.mark.parametrize(
    "narrowing",
    [{"top_p": 0.01, "temperature": 1, "seed": 1}, {"structured_outputs": {"choice": ["x"]}}],
)
def test_impossible_tokens_have_finite_logprobs(server, narrowing):
    entries = ask_streamed(
        server, logprobs=True, top_logprobs=20, max_tokens=2, **narrowing
    ).only.logprobs["content"]
    assert all(-9999 <= top["logprob"] <= 0 for entry in entries for top in entry["top_logprobs"])
    assert (
        len(
            ask_whole(server, prompt="A", logprobs=5, max_tokens=1, **narrowing).only.logprobs[
                "tokens"
            ]
        )
        == 1
    )


@pytest.mark.parametrize("asking", [ask_whole, ask_streamed])
def test_prompt_logprobs(server, reference, asking):
    reply = asking(server, prompt=PROMPT, prompt_logprobs=1, max_tokens=1).payloads[0]
    first, *places = reply["choices"][0]["prompt_logprobs"]
    assert first is None
    for token, place, row in zip(
        PROMPT[1:], places, true_logprobs(reference, PROMPT), strict=False
    ):
        assert place.keys() == {str(token), str(row.argmax().item())}
        assert place[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        assert place[str(token)]["rank"] == (row >= row[token]).sum()
    assert places[1][str(KIWI)]["decoded_token"] == " kiwi"
    chat = asking(server, prompt_logprobs=0, max_tokens=1)
    [listed] = [
        payload["prompt_logprobs"] for payload in chat.payloads if "prompt_logprobs" in payload
    ]
    assert len(listed) == chat.usage["prompt_tokens"]
