"""Counts and times one model's jobs. It runs for every token, so it keeps plain numbers."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass

from shared.outputs import Output

# vLLM's bounds, so that quantiles from the two servers can be compared.
# fmt: off
_PHASE_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960,
                  1920, 7680)
_FIRST_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5,
                  10, 20, 40, 80, 160, 640, 2560)
_GAP_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10,
                20, 40, 80)
# fmt: on
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


@dataclass(slots=True)
class JobStats:
    is_bulk: bool
    prompt_tokens: int
    generated_tokens: int
    arrived_at: float
    started_at: float = 0
    first_token_at: float | None = None
    last_token_at: float = 0


class Metrics:
    """Pairs are indexed by whether the job is bulk."""

    def __init__(self) -> None:
        self.prompt_tokens = self.looked_up_tokens = self.cached_tokens = 0
        self.generated_tokens = [0, 0]
        self.requests = self.preemptions = self.resumes = 0
        self.finishes = Counter(stop=0, length=0, abort=0, error=0)
        self.waits = Histogram(_FIRST_SECONDS), Histogram(_FIRST_SECONDS)
        self.first_token = Histogram(_FIRST_SECONDS)
        self.gaps = Histogram(_GAP_SECONDS)
        self.mean_gap = Histogram(_GAP_SECONDS)
        self.queued = Histogram(_PHASE_SECONDS)
        self.prefill = Histogram(_PHASE_SECONDS)
        self.decode = Histogram(_PHASE_SECONDS)
        self.inference = Histogram(_PHASE_SECONDS)
        self.whole = Histogram(_PHASE_SECONDS)
        self.prompt_length = Histogram(_TOKENS)
        self.answer_length = Histogram(_TOKENS)
        self.longest_answer = Histogram(_TOKENS)  # of a prompt's choices

    def on_tokens(self, job: JobStats, output: Output, now: float, steps: int = 1) -> None:
        """`steps` gave the output, and reached the front with no gap between them."""
        self.gaps.counts[0] += steps - 1
        self.generated_tokens[job.is_bulk] += (count := len(output.token_ids))
        job.generated_tokens += count
        if job.first_token_at is None:
            job.first_token_at = now
            self.first_token.observe(now - job.arrived_at)
            self.waits[job.is_bulk].observe(job.started_at - job.arrived_at)
            self.looked_up_tokens += job.prompt_tokens
            self.cached_tokens += output.cached_tokens
        else:
            self.gaps.observe(now - job.last_token_at)
        job.last_token_at = now
        if output.finish:
            self.finishes["length" if output.finish.reason == "length" else "stop"] += 1
            self._time(job, job.first_token_at, now)

    def _time(self, job: JobStats, first_token_at: float, now: float) -> None:
        self.queued.observe(job.started_at - job.arrived_at)
        self.prefill.observe(first_token_at - job.started_at)
        self.decode.observe(now - first_token_at)
        self.inference.observe(now - job.started_at)
        self.whole.observe(now - job.arrived_at)
        self.prompt_length.observe(job.prompt_tokens)
        self.answer_length.observe(length := job.generated_tokens)
        if length > 1:
            self.mean_gap.observe((now - first_token_at) / (length - 1))
