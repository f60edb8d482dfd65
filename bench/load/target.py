"""The server under load."""

from dataclasses import dataclass, field

import aiohttp
import msgspec

from bench.errors import BenchError


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class Target:
    url: str  # with or without /v1
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 300  # of silence

    def url_of(self, path: str) -> str:
        return f"{self.url.rstrip('/').removesuffix('/v1')}/v1{path}"

    def session(self) -> aiohttp.ClientSession:
        key = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return aiohttp.ClientSession(
            # Shorter than servers keep a connection, or a request could race with its closing.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout),
            headers={"content-type": "application/json", **key},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def first_model(self) -> str:
        url = self.url_of("/models")
        try:
            async with self.session() as session, session.get(url) as response:
                if response.status != 200:
                    flag = "--api-key" if response.status in (401, 403) else "--url or --model"
                    raise BenchError(f"{url} answered HTTP {response.status}; check {flag}")
                return msgspec.json.decode(await response.read(), type=_Models).data[0].id
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"cannot reach {url}: {error}") from None
        except (msgspec.DecodeError, IndexError):
            raise BenchError(f"{url} lists no model; give one with --model") from None
