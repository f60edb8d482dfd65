"""How a command reaches a running server, or else its state folder."""

import argparse
import os
from pathlib import Path
from typing import Any

import httpx

from gateway.cli.loopback import is_on_this_machine
from gateway.config.values import from_home, server_root
from shared.errors import StartError

CONNECT_SECONDS = 10
ADMIN_VARIABLE = "HEADRACE_ADMIN_KEY"
DEFAULT_URL = "http://127.0.0.1:8000"


class RefusedError(StartError):
    def __init__(self, message: str, code: str | None) -> None:
        super().__init__(message)
        self.code = code


class AdminClient:
    def __init__(
        self,
        url: str | None,
        key: str | None,
        takes_folder: bool = True,
        variable: str = ADMIN_VARIABLE,
    ) -> None:
        """`variable` has the key if none is given."""
        self._url = server_root(DEFAULT_URL if url is None else url)
        self._key = (key or os.environ.get(variable, "")).strip()
        self._variable = variable
        self._is_default = url is None
        self._hint = (
            ". Start `headrace serve`, or give the server's --url"
            + ", or its --state-dir" * takes_folder
        )

    def call(self, method: str, path: str, expected: str, **request: Any) -> dict[str, Any]:
        """Headrace's reply has the field `expected`. Raises `StartError`."""
        url, key = self._url, self._key
        headers = {b"authorization": f"Bearer {key}".encode()} if key else {}
        try:
            reply = httpx.request(
                *(method, url + path),
                headers=headers,
                timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
                trust_env=not is_on_this_machine(url),
                **request,
            )
        except httpx.LocalProtocolError:  # its text would show the key
            raise StartError("the key has a character that cannot be sent") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            hint = self._hint * self._is_default
            raise StartError(f"cannot reach {url}: {error}{hint}") from None
        try:
            body = reply.json()
            if reply.is_success and expected in body:
                return dict(body)
            kind = "an admin key" if self._variable == ADMIN_VARIABLE else "an API key"
            hint = f" Set {self._variable} to {kind}." * (reply.status_code in (401, 403))
            raise RefusedError(body["error"]["message"] + hint, body["error"].get("code"))
        except (ValueError, LookupError, TypeError, AttributeError):
            message = f"{url} answered {reply.status_code}, and not as Headrace would"
            raise StartError(message) from None


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Which server")
    target = group.add_mutually_exclusive_group()
    target.add_argument("--url", help=f"a running server (default: {DEFAULT_URL})")
    target.add_argument(
        "--state-dir", type=_folder, metavar="DIR", help="a server's folder, running or not"
    )
    group.add_argument(
        "--admin-key", "--api-key", metavar="KEY", help="for --url (default: $HEADRACE_ADMIN_KEY)"
    )


def _folder(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty")
    return from_home(text)
