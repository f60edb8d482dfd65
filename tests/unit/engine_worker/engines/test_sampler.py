from collections import Counter

import pytest
import torch

from engine_worker.engines.portable.sampler import process, sample
from shared.sampling import Sampling

DRAWS = 3000
LOGITS = torch.tensor([0.5, 0.25, 0.15, 0.1]).log()


def draw(sampling, token_ids, prompt_length):
    processed = process(LOGITS, sampling, token_ids, prompt_length)
    return sample(processed, sampling, len(token_ids) - prompt_length)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [50, 25, 15, 10]),
        ({"temperature": 0.5}, [50**2, 25**2, 15**2, 10**2]),
        ({"top_k": 2}, [50, 25, 0, 0]),
        ({"top_p": 0.8}, [50, 25, 15, 0]),
        ({"top_k": 3, "top_p": 0.8}, [50, 25, 0, 0]),
        ({"min_p": 0.25}, [50, 25, 15, 0]),
        ({"logit_bias": {0: -100}}, [0, 25, 15, 10]),
    ],
)
def test_the_distribution(options, weights):
    counts = Counter(draw(Sampling(seed=seed, **options), [1], 1) for seed in range(DRAWS))
    for token, weight in enumerate(weights):
        expected = pytest.approx(weight / sum(weights), abs=0.03 if weight else 0)
        assert counts[token] / DRAWS == expected


@pytest.mark.parametrize(
    ("options", "prompt", "answer", "expected"),
    [
        ({"repetition_penalty": 2.1}, [0], [], 1),
        ({"presence_penalty": 1}, [0], [], 0),
        ({"presence_penalty": 0.5}, [3], [0, 0], 0),
        ({"frequency_penalty": 0.5}, [3], [0, 0], 1),
    ],
)
def test_what_each_penalty_counts(options, prompt, answer, expected):
    assert draw(Sampling(temperature=0, **options), prompt + answer, len(prompt)) == expected
