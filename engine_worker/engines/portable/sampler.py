"""Picks one sequence's next token. The order of the steps is vLLM's."""

import random

import torch
from torch import Tensor

from shared.sampling import Sampling

GREEDY_BELOW = 1e-5


def process(logits: Tensor, sampling: Sampling, token_ids: list[int], prompt_length: int) -> Tensor:
    """The logits that a token is drawn from."""
    logits = _adjust(logits.clone(), sampling, token_ids, prompt_length)
    if sampling.temperature < GREEDY_BELOW:
        return logits
    logits /= sampling.temperature
    if sampling.min_p or sampling.top_k > 0 or sampling.top_p < 1:
        logits[_truncate(logits.softmax(0), sampling) == 0] = -torch.inf
    return logits


def sample(processed: Tensor, sampling: Sampling, position: int) -> int:
    """Keeps no state, so a token depends neither on the batch nor on where a job was resumed."""
    if sampling.temperature < GREEDY_BELOW:
        return int(processed.argmax())
    source = random if sampling.seed is None else random.Random(f"{sampling.seed} {position}")
    cumulative = processed.softmax(0).cumsum(0, dtype=torch.float64)
    # The point lies in (0, total], so it cannot fall on a token without weight.
    return int(torch.searchsorted(cumulative, (1 - source.random()) * cumulative[-1]))


def _adjust(logits: Tensor, sampling: Sampling, token_ids: list[int], prompt_length: int) -> Tensor:
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(token_ids).unique()
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        answer = torch.tensor(token_ids[prompt_length:], dtype=torch.long)
        seen, counts = answer.unique(return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return logits


def _truncate(weights: Tensor, sampling: Sampling) -> Tensor:
    if sampling.min_p:
        weights[weights < sampling.min_p * weights.max()] = 0
    if 0 < sampling.top_k < len(weights):
        weights[weights < weights.topk(sampling.top_k).values[-1]] = 0
    if sampling.top_p < 1:
        ranked, order = weights.sort(descending=True)
        enough = ranked.cumsum(0)[:-1] >= sampling.top_p * ranked.sum()
        weights[order[1:][enough]] = 0
    return weights
