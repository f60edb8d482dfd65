"""`headrace reload`."""

import json
import socket
from typing import Any

from gateway.cli.admin_client import AdminClient
from gateway.cli.output import write
from gateway.config.flags import CommandParser, with_dashes
from gateway.supervisor.changes import sentences
from gateway.supervisor.control_socket import find_servers
from gateway.supervisor.messages import Reload, Reloaded
from shared.errors import StartError
from shared.frames import BlockingFrames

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
        changes = AdminClient(options.url, options.admin_key).call(
            "POST", "/admin/reload", "models"
        )
    text = json.dumps(changes) if options.json else "\n".join(["Reloaded.", *sentences(changes)])
    write(f"{text}\n")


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
