"""For the tiny model, a request with each kind of state that a resume must restore."""

from tests.support.tiny_model import END

A, B = b"ab"
STORY = {"prompt": "Once upon a time", "max_tokens": 12, "ignore_eos": True}
NOTE = {"type": "object", "properties": {"a": {"const": "1 2 3"}}, "required": ["a"]}
THINKING = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}]
END_OF_THINKING = END + 3

STATEFUL = {
    "none": {**STORY, "repetition_penalty": 1.4},
    "seed": {**STORY, "temperature": 1, "top_p": 0.9, "top_k": 40, "seed": 7, "logprobs": 2},
    "penalties": {**STORY, "frequency_penalty": 2, "presence_penalty": 1, "logit_bias": {A: 15}},
    "bad words": {**STORY, "bad_words": ["a" * 6], "logit_bias": {A: 100, B: 50}},
    "min_tokens": {"prompt": "A", "max_tokens": 40, "min_tokens": 10, "logit_bias": {END: 100}},
    "grammar": {"prompt": "A", "max_tokens": 40, "structured_outputs": {"regex": "1:(a[0-9]){5}"}},
    "call": {
        "tools": [{"type": "function", "function": {"name": "note", "parameters": NOTE}}],
        "tool_choice": {"type": "function", "function": {"name": "note"}},
        "max_tokens": 40,
        "logit_bias": {ord("}"): 100},
    },
}
