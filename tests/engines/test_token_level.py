"""/generate and /abort."""

import pytest

from tests.support.asking import ask_whole
from tests.support.generate import all_frames, generate
from tests.support.smollm import CONTEXT, END, KIWI, force


def test_the_whole_reply_has_an_entry_for_each_choice(server):
    assert generate(server, prompt_token_ids=[11977, 3187], n=2, max_tokens=3, **force(KIWI)) == {
        "code": 0,
        "msg": "success",
        "text": [" kiwi kiwi kiwi"] * 2,
        "token_ids": [[KIWI] * 3] * 2,
        "finish_reason": ["length"] * 2,
        "cumulative_logprob": [0.0] * 2,
        "num_prompt_tokens": [2] * 2,
        "num_generated_tokens": [3] * 2,
    }


def test_a_stream_has_a_frame_for_each_token(server):
    frames = all_frames(server, prompt_token_ids=[11977], max_tokens=3, **force(KIWI))
    assert frames == [
        {
            "code": 0,
            "msg": "success",
            "text": [" kiwi" * count],
            "token_ids": [KIWI],
            "finish_reason": [reason],
            "cumulative_logprob": [0.0],
            "num_prompt_tokens": [1],
            "num_generated_tokens": [count],
        }
        for count, reason in enumerate(["false", "false", "length"], 1)
    ]


def test_choices_of_different_lengths_stream_in_step(server):
    odds = {"allowed_token_ids": [*range(KIWI, KIWI + 4), END], "temperature": 2}
    body = {"prompt_token_ids": [KIWI] * 6, "n": 6, "seed": 1, "logprobs": 1, **odds}
    whole, frames = generate(server, **body), all_frames(server, **body)
    lengths = whole["num_generated_tokens"]
    assert len(set(lengths)) > 1
    assert len(frames) == max(lengths)
    for index, length in enumerate(lengths):
        assert [f["token_ids"][index] for f in frames[:length]] == whole["token_ids"][index]
        reasons = [frame["finish_reason"][index] for frame in frames]
        assert reasons.count("false") == length - 1
    assert frames[-1]["text"] == whole["text"]
    assert frames[-1]["cumulative_logprob"] == pytest.approx(whole["cumulative_logprob"], abs=1e-2)


def test_it_samples_and_scores_as_a_completion_does(server):
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 2, "stop": "\n"}
    reply = generate(server, prompt_token_ids=[11977, 3187], **options)
    choice = ask_whole(server, prompt=[11977, 3187], **options).only
    assert (reply["text"], reply["finish_reason"]) == ([choice.text], [choice.finish_reason])
    total = sum(choice.logprobs["token_logprobs"])
    assert reply["cumulative_logprob"] == pytest.approx([total], abs=1e-3)


def test_embeddings_are_refused_by_name_for_a_text_model(server):
    reply = generate(server, prompt_token_ids=[1], prompt_embeds=[[0.5]])
    assert reply["code"] == 4002
    assert "takes no `prompt_embeds`" in reply["msg"]
    assert generate(server, prompt_token_ids=[1] * CONTEXT)["code"] == 4002
