"""The requests that the checks make."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import httpx
import psutil

from gateway.cli.doctor.report import CheckError, NotApplicableError
from shared.capabilities import Capabilities

# The longest silence. An answer waits that long while a large model is loaded again.
REPLY_SECONDS = 1800
POLL_SECONDS = 0.005

# Whatever the model's generation config says.
_PLAIN_SAMPLING = {"temperature": 0, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
_NO_THINKING = {"enable_thinking": False, "thinking": False}

NO_TEMPLATE = "The model has no chat template."

Body = dict[str, Any]


@dataclass
class CheckAnswer:
    """It grows as its stream is read."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, str]] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, choice: Body) -> None:
        delta = choice.get("delta") or {"content": choice.get("text")}
        self.token_ids += choice.get("token_ids") or []
        self.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
        self.text += delta.get("content") or ""
        self.reasoning += delta.get("reasoning") or ""
        self.finish_reason = choice["finish_reason"]
        for call in delta.get("tool_calls", ()):
            if call["index"] == len(self.calls):
                self.calls.append({"name": call["function"]["name"], "arguments": ""})
            self.calls[call["index"]]["arguments"] += call["function"]["arguments"]

    def require_past_reasoning(self) -> None:
        if self.finish_reason == "length" and not (self.text or self.calls):
            raise NotApplicableError(
                f"The model still reasoned after {len(self.token_ids)} tokens."
            )


class RefusedError(CheckError):
    def __init__(self, error: Body) -> None:
        super().__init__(f"The server answered {error['code']}: {error['message']}")
        self.field = error["param"]


class DoctorClient:
    def __init__(self, url: str, key: str, engine: Capabilities) -> None:
        self.engine = engine
        headers = {"authorization": f"Bearer {key}"}
        self._http = httpx.AsyncClient(
            base_url=url, headers=headers, timeout=REPLY_SECONDS, trust_env=False
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    def chat(self, question: str) -> Body:
        if "chat" not in self.engine.tasks:
            raise NotApplicableError(NO_TEMPLATE)
        return self.chat_or_prompt(question)

    def chat_or_prompt(self, question: str) -> Body:
        body: Body = {"max_tokens": min(4096, self.engine.max_model_len // 2)}
        if "chat" not in self.engine.tasks:
            return body | {"prompt": question}
        messages = [{"role": "user", "content": question}]
        return body | {"messages": messages, "chat_template_kwargs": _NO_THINKING}

    async def post(self, path: str, body: Body) -> Any:
        with _as_check_error():
            reply = await self._http.post(path, json=body)
        if reply.is_error:
            raise RefusedError(reply.json()["error"])
        return reply.json()

    async def status(self) -> Any:
        with _as_check_error():
            return (await self._http.get("/status")).json()["models"][0]

    async def until_status(self, condition: Callable[[Any], object]) -> None:
        while not condition(await self.status()):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)

    async def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        body = {"prompt": text, "add_special_tokens": add_special_tokens}
        return list((await self.post("/tokenize", body))["tokens"])

    async def ask(self, body: Body, answer: CheckAnswer | None = None) -> CheckAnswer:
        """Streams, into `answer` if the caller wants to watch."""
        answer = answer or CheckAnswer()
        path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        body = _PLAIN_SAMPLING | body | {"stream": True, "return_token_ids": True}
        with _as_check_error():
            async with self._http.stream("POST", path, json=body) as reply:
                if reply.is_error:
                    raise RefusedError(json.loads(await reply.aread())["error"])
                async for line in _lines(reply):
                    if line.startswith(b"data: {"):
                        if "error" in (event := json.loads(line[6:])):
                            raise RefusedError(event["error"])
                        for choice in event["choices"]:
                            answer.add(choice)
        return answer

    async def seconds_for(self, body: Body) -> tuple[float, float]:
        """Until an answer's first token, and from then to its end."""
        answer, began = CheckAnswer(), time.monotonic()
        asking = asyncio.create_task(self.ask(body, answer))
        await until(lambda: answer.token_ids or asking.done())
        first = time.monotonic()
        await asking
        return first - began, time.monotonic() - first

    async def rescore(self, prompt_ids: list[int], token_ids: list[int]) -> list[float]:
        """The logprobs of an answer's tokens, from one prefill."""
        body = {"prompt": prompt_ids + token_ids, "echo": True, "logprobs": 0, "max_tokens": 0}
        return (await self.ask(body)).logprobs[len(prompt_ids) :]


def signal_worker(number: int) -> None:
    """The server runs in this process, so its worker is a child."""
    for worker in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "engine_worker" in worker.cmdline():
                worker.send_signal(number)


async def until(condition: Callable[[], object]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)


async def _lines(reply: httpx.Response) -> AsyncIterator[bytes]:
    """httpx would also end a line at U+2028 in a model's text."""
    rest = b""
    async for chunk in reply.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line


@contextlib.contextmanager
def _as_check_error() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise CheckError(f"The request failed: {error!r}") from error
