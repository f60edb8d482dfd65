"""Real answers from both real engines."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.support.asking import CHAT, HELLO, Choice, ask, ask_whole
from tests.support.smollm import BYTE_F0, CONTEXT, END, KIWI, MODEL, SLOTS, force

STORY = "Once upon a time, there was a"


@pytest.fixture
def sdk(smollm):
    with openai.OpenAI(base_url=f"{smollm.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_sdk_streams_a_chat(sdk):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = list(
        sdk.chat.completions.create(model=MODEL, messages=question, temperature=0, stream=True)
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert len(chunks) > 3
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK's view of the route
def test_the_sdk_streams_a_completion(sdk):
    chunks = list(
        sdk.completions.create(model=MODEL, prompt="1, 2, 3, 4,", temperature=0, stream=True)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks).startswith(" 5, 6, 7")
    assert chunks[-1].choices[0].finish_reason == "length"


def test_the_sdk_finds_the_model(sdk):
    assert [model.id for model in sdk.models.list()] == [MODEL]
    assert sdk.models.retrieve(MODEL).max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("other/model")


def test_the_printed_curl_line_works(server):
    line = re.search(r"^ *(curl .*)$", server.log, re.MULTILINE)[1]
    reply = subprocess.run(line, shell=True, capture_output=True, check=True).stdout
    assert json.loads(reply)["usage"]["completion_tokens"] > 0


def test_a_chat_equals_transformers(smollm, smollm_reference, tokenizer):
    inputs = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    prompt_tokens = inputs["input_ids"].shape[1]
    with torch.inference_mode():
        expected = smollm_reference.generate(**inputs, max_new_tokens=24, do_sample=False)[
            0, prompt_tokens:
        ]
    answer = ask(smollm, max_tokens=24)
    assert answer.only.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert answer.usage["prompt_tokens"] == prompt_tokens
    assert answer.usage["completion_tokens"] == len(expected)


def test_more_requests_than_the_window_each_get_their_own_answer(server, tokenizer):
    tokens = range(3000, 3000 + 5 * SLOTS)
    with ThreadPoolExecutor(len(tokens)) as pool:
        answers = pool.map(lambda token: ask(server, max_tokens=3, **force(token)), tokens)
    assert [a.only.text for a in answers] == [tokenizer.decode([token] * 3) for token in tokens]


@pytest.mark.parametrize(
    ("options", "expected", "tokens"),
    [
        ({"max_tokens": 2}, Choice(" kiwi kiwi", "length"), 2),
        ({"max_tokens": 9, "max_completion_tokens": 3}, Choice(" kiwi" * 3, "length"), 3),
        ({"prompt": "Fruit:"}, Choice(" kiwi" * 16, "length"), 16),
        ({"stop": ["wi ki"]}, Choice(" ki", "stop", "wi ki"), 2),
        ({"stop": "wi ki"}, Choice(" ki", "stop", "wi ki"), 2),
        ({"stop": "wi ki", "max_tokens": 2}, Choice(" ki", "stop", "wi ki"), 2),
        ({"stop": ["kiwi!"], "max_tokens": 2}, Choice(" kiwi kiwi", "length"), 2),
        ({"stop": [""], "max_tokens": 1}, Choice(" kiwi", "length"), 1),
        ({"stop": [], "max_tokens": 1}, Choice(" kiwi", "length"), 1),
        ({"stop_token_ids": [KIWI]}, Choice("", "stop", KIWI), 1),
        (force(END), Choice("", "stop"), 1),
        ({**force(END), "ignore_eos": True, "max_tokens": 3}, Choice("", "length"), 3),
        ({**force(BYTE_F0), "max_tokens": 1}, Choice("\ufffd", "length"), 1),
    ],
)
def test_how_an_answer_ends(server, options, expected, tokens):
    answer = ask(server, **force(KIWI) | options)
    assert answer.only == expected
    assert answer.usage["completion_tokens"] == tokens


def test_a_seed_repeats_an_answer_even_in_a_busy_batch(server):
    def story(seed):
        return ask_whole(server, prompt=STORY, temperature=1.2, seed=seed).only.text

    alone = story(7)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(story, [None, 7, 8, None]))
    assert together[1] == alone
    assert len(set(together)) == 4


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_narrow_sampling_is_greedy(server, narrowing):
    greedy = ask_whole(server, prompt=STORY)
    assert ask_whole(server, prompt=STORY, temperature=1.5, seed=3, **narrowing) == greedy
    assert ask_whole(server, prompt=STORY, temperature=1.5, seed=3) != greedy


def test_choices_take_successive_seeds_and_the_prompt_counts_once(server):
    options = {"temperature": 1.5, "max_tokens": 6, "ignore_eos": True}
    singles = [ask_whole(server, seed=seed, **options) for seed in (5, 6, 7)]
    answer = ask(server, n=3, seed=5, **options)
    assert answer.choices == [single.only for single in singles]
    assert answer.usage["prompt_tokens"] == singles[0].usage["prompt_tokens"]
    assert answer.usage["completion_tokens"] == 18


def test_prompts_as_text_ids_and_lists(server, tokenizer):
    texts = [STORY, "1, 2, 3,"]
    ids = [tokenizer.encode(text) for text in texts]
    first, second = (ask_whole(server, prompt=text, max_tokens=4).only for text in texts)
    assert ask(server, prompt=ids[0], max_tokens=4).choices == [first]
    assert ask(server, prompt=texts, max_tokens=4).choices == [first, second]
    assert ask(server, prompt=ids, max_tokens=4, n=2).choices == [first, first, second, second]


def test_text_parts_and_the_developer_role(server):
    def reply(role, content):
        return ask_whole(
            server, messages=[{"role": role, "content": content}, *HELLO], max_tokens=6
        )

    assert reply("developer", [{"type": "text", "text": "Be brief."}]) == reply(
        "system", "Be brief."
    )


def test_usage_is_streamed_only_on_request(server):
    with server.stream(CHAT, {"messages": HELLO, "max_tokens": 2, **force(KIWI)}) as events:
        *chunks, _ = events
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == " kiwi kiwi"
    assert not any("usage" in chunk for chunk in chunks)
