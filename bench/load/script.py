"""Writes a workload out as the conversations to hold. The same seed gives the same ones."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError
from bench.load.replay import PATHS, Body, recorded_conversations
from bench.load.workloads import Workload

MOST_WORDS = 200_000_000  # all prompts are written before the clock starts

# Each is one token in common vocabularies, so a prompt's words are about its tokens.
WORDS = """a and bank before carry channel clear day dry every farm field gate grain hill in it
left light little long man morning night of old open river road run sea ship slow small stone story
summer than the their to town turn wait walk water wheel where wide wind with work yard""".split()  # noqa: SIM905


@dataclass(slots=True)
class ScriptedChat:
    path: str
    turns: list[Body]  # a later turn's messages follow the earlier ones and their answers
    start: float | None  # in seconds from the run's start; None in a closed loop


def write_script(workload: Workload, model: str, seed: int) -> list[ScriptedChat]:
    # Each has its own dice, so that another rate sends the same prompts.
    texts, times = (random.Random(f"{seed} {workload.name} {use}") for use in ("texts", "times"))
    written = list((_replayed if workload.replay else _invented)(workload, texts))
    starts = _arrivals(workload, len(written), times)
    return [
        ScriptedChat(path, [_completed(turn, path, workload, model) for turn in turns], start)
        for (path, turns), start in zip(written, starts, strict=True)
    ]


def _arrivals(workload: Workload, count: int, dice: random.Random) -> Sequence[float | None]:
    if not workload.rate:
        return [None] * count
    spread = workload.burstiness**2
    gaps = [dice.gammavariate(1 / spread, 1) if spread else 1 for _ in range(count)]
    # Scaled to the exact rate, which a short run would miss by a fifth or more.
    span, total = count / workload.rate, sum(gaps) or 1
    return [span * (part / total) for part in itertools.accumulate(gaps)]


def _replayed(workload: Workload, dice: random.Random) -> Iterator[tuple[str, list[Body]]]:
    recorded = recorded_conversations(Path(workload.replay or ""), workload.ignore_eos)
    dice.shuffle(recorded)
    for path, turns in itertools.islice(
        itertools.cycle(recorded), workload.requests or len(recorded)
    ):
        yield path, turns[: workload.turns]


def _invented(workload: Workload, dice: random.Random) -> Iterator[tuple[str, list[Body]]]:
    count, turns = workload.requests or 0, workload.turns or 1
    each = turns * workload.inputs * (workload.prompt_words.middle + workload.prefix_words)
    if count * each + workload.prefixes * workload.prefix_words > MOST_WORDS:
        raise BenchError(f"the prompts would have more than {MOST_WORDS:,} words in all")
    if turns > 1 and workload.route != "chat":
        raise BenchError("--turns needs --route chat")
    prefixes = [dice.choices(WORDS, k=workload.prefix_words) for _ in range(workload.prefixes)]

    def prefix() -> list[str]:
        return dice.choice(prefixes) if prefixes else dice.choices(WORDS, k=workload.prefix_words)

    def text(is_opening: bool = True) -> str:
        own = dice.choices(WORDS, k=workload.prompt_words.draw(dice))
        return " ".join(prefix() + own if is_opening else own)

    def turn(number: int) -> Body:
        if workload.route == "embedding":  # in base64, as OpenAI's client asks for them
            return {"input": [text() for _ in range(workload.inputs)], "encoding_format": "base64"}
        options: Body = {"max_tokens": workload.max_tokens.draw(dice), "temperature": 0}
        if workload.ignore_eos:
            options["ignore_eos"] = True
        if workload.route == "completion":
            return {"prompt": text(), **options}
        earlier = _calls(prefix(), workload.history) if workload.history and not number else []
        question = {"role": "user", "content": text(number == 0 and not earlier)}
        return {"messages": [*earlier, question], **options}

    return ((PATHS[workload.route], list(map(turn, range(turns)))) for _ in range(count))


def _calls(words: list[str], count: int) -> list[Body]:
    """An agent's earlier messages, with the words as the results of its calls."""
    messages: list[Body] = [{"role": "user", "content": "Read the files."}]
    for n in range(count):
        function = {"name": "read_0", "arguments": f'{{"path": "{n}.txt"}}'}
        call = {"id": f"call{n:05}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": "Reading.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": " ".join(words[n::count])},
        ]
    return messages


def _completed(turn: Body, path: str, workload: Workload, model: str) -> Body:
    body = {name: turn[name] for name in turn if name not in ("stream", "stream_options")}
    if workload.stream and path != PATHS["embedding"]:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if workload.chats_beside:
        body["service_tier"] = "flex"
    return {**body, "model": model, **workload.extra_body}
