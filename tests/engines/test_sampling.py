"""Sampling options on both engines, against direct computations in transformers."""

from collections import Counter

import pytest
import torch

from tests.support.asking import HELLO, Choice, ask, ask_streamed, ask_whole
from tests.support.readings import reading
from tests.support.server import wait_for
from tests.support.smollm import END, KIWI, force
from tests.support.usage import sum_of, used

STORY = "Once upon a time, there was a"
START = 1  # <|im_start|>, a special token


@pytest.mark.parametrize(
    "penalties",
    [{"repetition_penalty": 1.5}, {"presence_penalty": 2}, {"frequency_penalty": 1.5}],
    ids=str,
)
def test_penalties_equal_a_direct_computation(server, reference, tokenizer, penalties):
    prompt, answer = tokenizer.encode("The cat and the dog and the cat and the"), []
    allowed = [*prompt[:3], *range(1000, 1005)]  # so few that they must repeat
    for _ in range(16):
        with torch.inference_mode():
            logits = reference(torch.tensor([prompt + answer])).logits[0, -1].tolist()
        repetition = penalties.get("repetition_penalty", 1)
        for token in {*prompt, *answer}:
            logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        for token, count in Counter(answer).items():
            logits[token] -= penalties.get("presence_penalty", 0)
            logits[token] -= penalties.get("frequency_penalty", 0) * count
        answer.append(max(allowed, key=logits.__getitem__))
    options = {"prompt": prompt, "return_token_ids": True, "allowed_token_ids": allowed}
    assert ask(server, **options, **penalties).only.token_ids == answer
    assert ask_whole(server, **options).only.token_ids != answer


@pytest.mark.parametrize(
    ("options", "length_penalty"),
    [
        ({"prompt": STORY}, 1),
        ({"messages": HELLO}, 1),
        ({"messages": HELLO}, 0),
        ({"messages": HELLO}, 2),
    ],
)
@pytest.mark.parametrize("engine", ["vllm"], indirect=True)  # the search is in the front
def test_beam_search_equals_transformers(
    smollm, smollm_reference, tokenizer, options, length_penalty
):
    if "prompt" in options:
        ids = torch.tensor([tokenizer.encode(STORY)])
    else:
        ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
    with torch.inference_mode():
        rows = smollm_reference.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            num_beams=3,
            num_return_sequences=2,
            length_penalty=length_penalty,
            max_new_tokens=12,
            do_sample=False,
        )[:, ids.shape[1] :].tolist()
    expected = [row[: row.index(END) + 1] if END in row else row for row in rows]
    beams = {"use_beam_search": True, "n": 2, "best_of": 3, "length_penalty": length_penalty}
    answer = ask_whole(smollm, **options, **beams, max_tokens=12, return_token_ids=True)
    assert [choice.token_ids for choice in answer.choices] == expected
    texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert [choice.text for choice in answer.choices] == texts
    assert answer.usage["completion_tokens"] == sum(map(len, expected))


def test_beams_over_several_prompts_stream_as_one_event(smollm):
    options = {
        "use_beam_search": True,
        "n": 2,
        "max_tokens": 4,
        "stop": ",",
        "echo": True,
        "logprobs": 1,
    }
    answer = ask(smollm, prompt=[STORY, "1, 2"], **options)
    assert len(answer.payloads) == 1
    assert answer.choices[:2] == ask_whole(smollm, prompt=STORY, **options).choices
    assert Choice("1, 2", "stop", ",") in answer.choices[2:]


def test_best_of_keeps_the_likeliest(server):
    options = {"prompt": STORY, "temperature": 1, "seed": 11, "max_tokens": 5}
    rivals = ask_whole(server, **options, n=4, logprobs=0).choices
    rivals.sort(key=lambda choice: -sum(choice.logprobs["token_logprobs"]))
    answer = ask(server, **options, n=2, best_of=4)
    assert answer.choices == rivals[:2]
    assert (len(answer.payloads), answer.choices[0].logprobs) == (1, {})
    chat = ask(server, temperature=1, seed=1, max_tokens=3, best_of=2)
    assert len(chat.payloads) == len(chat.choices) == 1


@pytest.mark.parametrize(
    ("options", "expected", "tokens"),
    [
        (
            {"stop": "wi ki", "include_stop_str_in_output": True},
            Choice(" kiwi ki", "stop", "wi ki"),
            2,
        ),
        (
            {"stop_token_ids": [KIWI], "include_stop_str_in_output": True},
            Choice(" kiwi", "stop", KIWI),
            1,
        ),
        ({"stop": "kiwi", "min_tokens": 2}, Choice(" kiwi kiwi ", "stop", "kiwi"), 3),
        ({"logit_bias": {END: 100, KIWI: 60}, "min_tokens": 2}, Choice(" kiwi kiwi", "stop"), 3),
        ({**force(START), "max_tokens": 2}, Choice("", "length"), 2),
        (
            {**force(START), "max_tokens": 2, "skip_special_tokens": False},
            Choice("<|im_start|>" * 2, "length"),
            2,
        ),
        (
            {
                **force(START),
                "max_tokens": 2,
                "skip_special_tokens": False,
                "spaces_between_special_tokens": False,
            },
            Choice("<|im_start|>" * 2, "length"),
            2,
        ),
        (
            {**force(START), "stop": "<|im_start|>", "include_stop_str_in_output": True},
            Choice("<|im_start|>", "stop", "<|im_start|>"),
            1,
        ),
        ({**force(START), "stop": "<|im_start|>"}, Choice("", "stop", "<|im_start|>"), 1),
        (
            {"logit_bias": None, "allowed_token_ids": [KIWI], "max_tokens": 1},
            Choice(" kiwi", "length"),
            1,
        ),
    ],
)
def test_what_ends_an_answer_and_what_it_shows(server, options, expected, tokens):
    answer = ask(server, **force(KIWI) | options)
    assert (answer.only, answer.usage["completion_tokens"]) == (expected, tokens)


def test_bad_words_are_left_out(smollm):
    options = {"prompt": "one, two, three,", "max_tokens": 1}
    assert ask_whole(smollm, **options).only.text == " four"
    assert ask(smollm, **options, bad_words=["four"]).only.text != " four"


@pytest.mark.parametrize(("side", "kept"), [(None, [7, 8, 9]), ("right", [5, 6, 7])])
def test_truncation_and_token_ids(server, side, kept):
    options = {"truncate_prompt_tokens": 3, "truncation_side": side, "return_token_ids": True}
    answer = ask(server, prompt=[5, 6, 7, 8, 9], max_tokens=2, **options, **force(KIWI))
    assert answer.payloads[0]["choices"][0]["prompt_token_ids"] == kept
    assert (answer.usage["prompt_tokens"], answer.only.token_ids) == (3, [KIWI] * 2)


def test_cached_tokens(server):
    options = {"prompt": "A prompt that no other test sends. " * 40, "max_tokens": 1}
    assert ask_whole(server, **options).cached_tokens == 0
    again = ask_streamed(server, **options)
    assert 100 < again.cached_tokens < again.usage["prompt_tokens"]
    assert ask_whole(server, **options, cache_salt="another tenant").cached_tokens == 0


def test_the_ledger_has_the_usage_that_clients_get(server):
    prompts = ["A prompt that is cached the second time. " * 40, "Another."]
    kinds = [{"n": 2}, {"n": 2, "best_of": 3, "temperature": 1}, {"n": 2, "use_beam_search": True}]
    wait_for(lambda: not reading(server, "headrace_key_open_requests"))
    before = used(server)
    answers = [
        way(server, prompt=prompts, max_tokens=4, **options)
        for options in kinds
        for way in (ask_whole, ask_streamed)
    ]
    told = [
        a.usage | {"prompt_tokens_details": {"cached_tokens": a.cached_tokens}} for a in answers
    ]
    assert tuple(n - m for n, m in zip(used(server), before, strict=True)) == sum_of(told)


def test_running_usage(server):
    running = {"include_usage": True, "continuous_usage_stats": True}
    answer = ask_streamed(server, max_tokens=4, stream_options=running, **force(KIWI))
    counts = [chunk["usage"]["completion_tokens"] for chunk in answer.payloads]
    assert counts == ["".join(answer.deltas[: end + 1]).count("kiwi") for end in range(len(counts))]
    assert counts[-1] == 4
