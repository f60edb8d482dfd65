"""Reads a file that a client has put in a message, if it is text."""

import base64
from urllib.parse import unquote_to_bytes


def text_of_file(name: str | None, data: str | None) -> str | None:
    """`data` is a data URL, or plain base64. None for any other kind of file, such as a PDF."""
    if not data:
        return None
    head, _, payload = data.rpartition(",") if data[:5] != "data:" else data.partition(",")
    try:
        is_base64 = not head or head.lower().endswith(";base64")
        raw = base64.urlsafe_b64decode(payload + "==") if is_base64 else unquote_to_bytes(payload)
        text = raw.decode("utf-8-sig")
    except ValueError:
        return None
    if text.startswith("%PDF-") or "\0" in text:
        return None
    return f"{name}\n{text}" if name else text


def left_out(kind: str) -> str:
    """For a part of a tool's result. To refuse it would end the conversation for good."""
    return f"[The tool's {kind} was left out, as this model cannot read it.]"
