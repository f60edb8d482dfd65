"""`headrace reload`."""

import json
import os
import socket
import sys
from typing import Any

import httpx

from gateway.config.flags import CommandParser, with_dashes
from gateway.config.values import server_root
from gateway.supervisor.changes import sentences
from gateway.supervisor.control_socket import find_servers
from gateway.supervisor.messages import Reload, Reloaded
from shared.errors import StartError
from shared.frames import BlockingFrames

CONNECT_SECONDS = 10

_DESCRIPTION = """\
Have a running server take its config file and its code as they now are on disk.

Without --pid or --url, it reloads your one server on this machine, and needs no key.
It waits for any new workers to load. The exit status is 1 if the reload failed.
"""


def run_reload(arguments: list[str]) -> None:
    parser = CommandParser("headrace reload", description=_DESCRIPTION)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--pid", type=int, help="the process of `headrace serve`, on this machine")
    target.add_argument("--url", help="a server to reach over HTTP")
    parser.add_argument(
        *("--admin-key", "--api-key"),
        metavar="KEY",
        help="for --url (default: $HEADRACE_ADMIN_KEY)",
    )
    parser.add_argument("--json", action="store_true", help="print what changed as JSON")
    options = parser.parse_args(list(map(with_dashes, arguments)))
    if options.url is None:
        changes = _reload_here(options.pid)
    else:
        key = (options.admin_key or os.environ.get("HEADRACE_ADMIN_KEY", "")).strip()
        changes = _reload_at(server_root(options.url), key)
    text = json.dumps(changes) if options.json else "\n".join(["Reloaded.", *sentences(changes)])
    sys.stdout.buffer.write(f"{text}\n".encode())  # no locale may make a reload look failed


def _reload_here(pid: int | None) -> dict[str, Any]:
    servers = find_servers()
    running = f"yours are {', '.join(map(str, sorted(servers)))}" if servers else "you have none"
    if pid is None and len(servers) > 1:
        raise StartError(f"several servers run on this machine, so choose with --pid: {running}")
    if (path := servers.get(pid or next(iter(servers), 0))) is None:
        missing = (
            f"{pid} is not a running server: {running}"
            if pid
            else "found no running server of yours"
        )
        raise StartError(f"{missing}. To reach another user's, or a service, use --url")
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            (frames := BlockingFrames(connection)).send(Reload())
            outcome: Reloaded = frames.receive(Reloaded)
    except (OSError, EOFError):
        raise StartError("the server stopped during the reload") from None
    if outcome.trouble:
        raise StartError(f"the reload failed: {outcome.trouble}")
    return {"status": "ok", **outcome.changes}


def _reload_at(url: str, key: str) -> dict[str, Any]:
    headers = {b"authorization": f"Bearer {key}".encode()} if key else {}
    try:
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        reply = httpx.post(f"{url}/admin/reload", headers=headers, timeout=timeout)
    except httpx.LocalProtocolError:  # its text would show the key
        raise StartError("the admin key has a character that cannot be sent") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartError(f"cannot reach {url}: {error}") from None
    try:
        body = reply.json()
        if reply.is_success and body["models"]:
            return dict(body)
        hint = " Set HEADRACE_ADMIN_KEY." if reply.status_code in (401, 403) and not key else ""
        raise StartError(body["error"]["message"] + hint)
    except (ValueError, LookupError, TypeError):
        raise StartError(f"{url} answered {reply.status_code}, and not as Headrace would") from None
