"""Which checks a model gets, and those that need no kill."""

import asyncio
import json
import statistics

from gateway.cli.doctor.client import CheckAnswer, DoctorClient, RefusedError, until
from gateway.cli.doctor.pooling import check_pooling, check_pooling_resume
from gateway.cli.doctor.report import CheckError, DoctorReport, NotApplicableError
from gateway.cli.doctor.resume import check_resume
from gateway.models.served_model import MAX_SEQUENCES

# Rounding to 16 bits moves a logprob by hundredths. A wrong kernel or cache moves it by units.
MAX_MEAN_LOGPROB_ERROR = 0.3

_CITIES = ["Paris", "Tōkyō"]
_PLACE = {
    "type": "object",
    "properties": {"city": {"enum": _CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
_TOOL = {"name": "get_weather", "description": "The weather in a city", "parameters": _PLACE}
_QUESTION = "What is the weather in Paris now?"


async def run_checks(client: DoctorClient, report: DoctorReport) -> None:
    if client.engine.pooler:
        await report.run("pooling", check_pooling(client))
        await report.run("resume", check_pooling_resume(client))
        return
    await report.run("chat", _chat(client))
    await report.run("logprobs", _logprobs(client))
    await report.run("structured output", _structured_output(client))
    await report.run("required tool call", _required_call(client))
    await report.run("automatic tool call", _automatic_call(client))
    await check_resume(client, report)
    await report.run("chat beside bulk work", _beside_bulk_work(client))


async def _chat(client: DoctorClient) -> str:
    answer = await client.ask(client.chat("What is the capital of France?") | {"max_tokens": 16})
    if not (answer.finish_reason and answer.token_ids):
        raise CheckError("The stream ended with no answer.")
    return f"It answered {answer.text or answer.reasoning!r}."


async def _logprobs(client: DoctorClient) -> str:
    prompt = await client.tokenize("Once upon a time")
    options = {"max_tokens": 24, "ignore_eos": True, "temperature": 1, "seed": 0, "logprobs": 0}
    answer = await client.ask({"prompt": prompt, **options})
    rescored = await client.rescore(prompt, answer.token_ids)
    error = statistics.mean(abs(a - b) for a, b in zip(answer.logprobs, rescored, strict=True))
    finding = f"Decode and prefill differ by {error:.4f} on average"
    if error > MAX_MEAN_LOGPROB_ERROR:
        raise CheckError(f"{finding}, which is more than rounding explains.")
    return f"{finding}."


async def _structured_output(client: DoctorClient) -> str:
    body = client.chat_or_prompt("Name a city, in JSON.")
    answer = await client.ask(body | {"structured_outputs": {"json": _PLACE}})
    answer.require_past_reasoning()
    return f"It answered {_place_in(answer.text)}."


async def _required_call(client: DoctorClient) -> str:
    tools = [{"type": "function", "function": _TOOL | {"strict": True}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    answer = await client.ask(client.chat(_QUESTION) | options)
    answer.require_past_reasoning()
    if [call["name"] for call in answer.calls] != [_TOOL["name"]]:
        raise CheckError(f"It made the calls {answer.calls}, and wrote {answer.text[:80]!r}.")
    return f"It called {_TOOL['name']} with {_place_in(answer.calls[0]['arguments'])}."


async def _automatic_call(client: DoctorClient) -> str:
    body = client.chat(_QUESTION) | {"tools": [{"type": "function", "function": _TOOL}]}
    watched = CheckAnswer()
    asking = asyncio.create_task(client.ask(body, watched))
    await until(lambda: asking.done() or (len(watched.text) > 200 and not watched.calls))
    asking.cancel()
    try:
        if asking.done():
            asking.result()
    except RefusedError as error:
        if error.field != "tool_choice":
            raise
        raise NotApplicableError("The model has no tool parser.") from None
    if watched.calls:
        return "It called {name} with {arguments}.".format_map(watched.calls[0])
    watched.require_past_reasoning()
    raise NotApplicableError(
        f"The model made no call. It began {watched.text[:60]!r}. If that looks like a call, "
        "it needs the vllm engine with the model's own --tool-call-parser."
    )


def _place_in(text: str) -> str:
    try:
        if (value := json.loads(text)) in [{"city": city} for city in _CITIES]:
            return json.dumps(value, ensure_ascii=False)
    except ValueError:
        pass
    raise CheckError(f"{text[:80]!r} does not match the schema.")


async def _beside_bulk_work(client: DoctorClient) -> str:
    """It is judged by order. What time is good enough depends on the hardware."""
    chat = client.chat_or_prompt("Hello") | {"max_tokens": 4}
    alone, _ = await client.seconds_for(chat)
    count = min(client.engine.max_num_seqs + 1, MAX_SEQUENCES)
    prompt = await client.tokenize("Once upon a time")
    length = min(4096, client.engine.max_model_len - len(prompt))
    body = {"prompt": [prompt] * count, "max_tokens": length, "ignore_eos": True}
    bulk = asyncio.create_task(client.post("/v1/completions", body | {"service_tier": "flex"}))

    async def wait_for_bulk_tokens() -> None:
        goal = (await client.status())["generated_tokens"] + count
        await client.until_status(lambda now: bulk.done() or now["generated_tokens"] >= goal)
        if bulk.done():
            bulk.result()

    try:
        await wait_for_bulk_tokens()
        beside, _ = await client.seconds_for(chat)
        left = (await client.status())["bulk"]
        await wait_for_bulk_tokens()
    finally:
        bulk.cancel()
    if left["waiting"] + left["started"] < count:
        raise CheckError(f"The chat waited {beside:.1f} s, until bulk requests had ended.")
    return (
        f"The first token took {alone * 1000:.0f} ms alone, and {beside * 1000:.0f} ms beside "
        f"{count} bulk requests."
    )
