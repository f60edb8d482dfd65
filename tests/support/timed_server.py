"""An OpenAI-compatible server whose delays and faults are known, for testing the load harness."""

import asyncio
import contextlib
import json
import threading
import time

from aiohttp import web


class TimedServer:
    """Each answer has `max_tokens` tokens, two to an event. The model's name chooses a fault."""

    def __init__(self, first=0.0, gap=0.0, slots=10_000):
        self.bodies, self.arrivals, self.keys = [], [], set()
        self.most_open = self._open = 0
        self._first, self._gap, self._slots = first, gap, asyncio.Semaphore(slots)

    def __enter__(self):
        app = web.Application()
        app.router.add_post("/v1/{route:.*}", self._answer)
        app.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _models(self, request):
        return web.json_response({"data": [{"id": "timed"}]})

    async def _answer(self, request):
        self.arrivals.append(time.monotonic())
        self.bodies.append(body := await request.json())
        self.keys.add(request.headers.get("authorization"))
        if body["model"] == "refuses":
            return web.Response(status=429, text="<script>Busy\x1b[2J")
        self._open += 1
        self.most_open = max(self.most_open, self._open)
        try:
            async with self._slots:
                return await (
                    self._stream(request, body) if body.get("stream") else self._whole(body)
                )
        finally:
            self._open -= 1

    async def _whole(self, body):
        await asyncio.sleep(self._first)
        choices = [{"message": {"content": "ab"}, "finish_reason": "length"}]
        return web.json_response({"choices": choices, "usage": _usage(body)})

    async def _stream(self, request, body):
        response, fault = (
            web.StreamResponse(headers={"content-type": "text/event-stream"}),
            body["model"],
        )
        await response.prepare(request)

        async def send(data):
            event = (
                f": comment\r\ndata: {data if isinstance(data, str) else json.dumps(data)}\r\n\r\n"
            )
            with contextlib.suppress(ConnectionError):
                await response.write(event[:20].encode())
                await response.write(event[20:].encode())

        await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for number in range(body["max_tokens"] // 2):
            await asyncio.sleep(self._gap if number else self._first)
            await send({"choices": [{"delta": {"content": "ab"}}]})
        if fault == "drops":
            request.transport.close()
        elif fault != "stops":
            last = {"choices": [{"delta": {}, "finish_reason": "length"}]}
            await send({"fails": {"error": {"message": "No"}}, "babbles": "{"}.get(fault, last))
            if fault != "counts nothing":
                await send({"choices": [], "usage": _usage(body)})
            await send("[DONE]")
        return response


def _usage(body):
    return {"prompt_tokens": 7, "completion_tokens": body["max_tokens"]}
