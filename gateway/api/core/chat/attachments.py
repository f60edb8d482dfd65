"""The images and files in a message. The worker checks an image's format and pixels."""

import asyncio
import base64
import functools
import ssl
from urllib.parse import unquote_to_bytes

from shared.errors import RequestError, invalid
from shared.prompts import Image

MAX_IMAGES = 32
MAX_IMAGE_BYTES = 20 * 2**20
MAX_FETCHED_BYTES = 32 * 2**20  # for one request, as much as a body may hold
FETCH_SECONDS = 10
MAX_REDIRECTS = 3


async def load_images(urls: list[str], domains: list[str], field: str) -> list[Image]:
    if len(urls) > MAX_IMAGES:
        raise invalid(field, f"`{field}` may hold at most {MAX_IMAGES} images.")
    images, room = [], MAX_FETCHED_BYTES
    try:
        async with asyncio.timeout(FETCH_SECONDS):
            for url in map(str.strip, urls):
                if url[:5].lower() == "data:":
                    data = _decode(url, field)
                else:
                    data = await _fetch(url, domains, min(room, MAX_IMAGE_BYTES), field)
                    room -= len(data)
                images.append(Image(data))
    except TimeoutError:
        raise _refusal(field, f"took more than {FETCH_SECONDS} s to fetch") from None
    return images


def decode_image(field: str, text: str) -> Image:
    try:
        data = _from_base64(text)
    except ValueError:
        raise invalid(field, f"An image in `{field}` is not valid base64.") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise invalid(field, f"An image in `{field}` is larger than {MAX_IMAGE_BYTES} bytes.")
    return Image(data)


def _from_base64(text: str) -> bytes:
    """Encoders differ in line breaks, alphabet and padding."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")


def _decode(url: str, field: str) -> bytes:
    head, _, payload = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise _refusal(field, "is a data URL without `;base64,`")
    return decode_image(field, payload).data


async def _fetch(url: str, domains: list[str], room: int, field: str) -> bytes:
    import httpx  # most servers never fetch, and the front should start quickly

    # A compressed body could grow without limit before it is counted, so none is decoded.
    headers = {"accept-encoding": "identity", "user-agent": "headrace"}
    try:
        async with httpx.AsyncClient(headers=headers, verify=_tls(), timeout=None) as client:
            target = httpx.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                if target.scheme not in ("http", "https") or target.host not in domains:
                    raise _refusal(
                        field, "must be a data URL, or come from a host in --allowed-media-domains"
                    )
                async with client.stream("GET", target) as response:
                    if response.next_request:
                        target = response.next_request.url
                        continue
                    if response.status_code != 200:
                        raise _refusal(field, f"could not be fetched: HTTP {response.status_code}")
                    data = bytearray()
                    async for piece in response.aiter_raw():
                        data += piece
                        if len(data) > room:
                            raise _refusal(
                                field, f"is larger than the {room} bytes that may be fetched"
                            )
                    return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
        raise _refusal(field, f"could not be fetched: {type(error).__name__}") from None
    raise _refusal(field, f"was redirected more than {MAX_REDIRECTS} times")


_tls = functools.cache(ssl.create_default_context)


def _refusal(field: str, fault: str) -> RequestError:
    return invalid(field, f"An image in `{field}` {fault}.")


def text_of_file(name: str | None, data: str | None) -> str | None:
    """`data` is a data URL, or plain base64. None for any other kind of file, such as a PDF."""
    if not data:
        return None
    head, _, payload = data.rpartition(",") if data[:5] != "data:" else data.partition(",")
    try:
        is_base64 = not head or head.lower().endswith(";base64")
        raw = _from_base64(payload) if is_base64 else unquote_to_bytes(payload)
        text = raw.decode("utf-8-sig")
    except ValueError:
        return None
    if text.startswith("%PDF-") or "\0" in text:
        return None
    return f"{name}\n{text}" if name else text


def left_out(kind: str) -> str:
    """For a part of a tool's result. To refuse it would end the conversation for good."""
    return f"[The tool's {kind} was left out, as this model cannot read it.]"
