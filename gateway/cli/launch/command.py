"""Asks the server for its model, and then becomes the agent."""

import os
import shlex
import shutil
import signal
import sys
import time
from argparse import Namespace
from urllib.parse import quote, urlsplit

from gateway.cli.admin_client import DEFAULT_URL, AdminClient, RefusedError
from gateway.cli.launch.agents import AGENTS, KEY_VARIABLE, Launch, Target
from gateway.cli.output import write
from gateway.config.flags import CommandParser
from gateway.config.values import server_root
from shared.errors import ErrorCode, StartError

POLL_SECONDS = 1

_DESCRIPTION = f"""\
Run Claude Code or Codex on a server's model. No file of the agent's settings is changed.

  headrace launch claude
  headrace launch codex --url http://gpu1:8000 -- exec "Fix the failing test"

If the server needs an API key, set {KEY_VARIABLE}.
"""
_NO_KEY = "none"  # an agent with no key would ask for a login
_LOOPBACK = "127.0.0.1", "localhost", "::1"
_TRIAL = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "wait", "parameters": {"type": "object"}}}],
    "max_tokens": 1,
}


def run_launch(arguments: list[str]) -> None:
    options, for_agent = _parse(arguments)
    agent = AGENTS[options.agent]
    if not (options.print or shutil.which(options.agent)):
        how = f"npm install --global {agent.package}"
        raise StartError(f"`{options.agent}` is not on the PATH. To install it, run: {how}")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the wait, with no traceback
    target = _ask_server(options)
    if target.context_tokens < agent.least_context_tokens:
        print(
            f"The context of {target.model!r} has {target.context_tokens:,} tokens, and "
            f"{options.agent} needs about {agent.least_context_tokens:,} to work. Serve a "
            "model with a longer one, or raise --max-model-len if that has cut it.",
            file=sys.stderr,
        )
    launch = agent.launch(target, for_agent)
    if (host := urlsplit(target.url).hostname) in _LOOPBACK:  # a proxy would see the key
        listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        hosts = f"{listed},{host}" if listed else str(host)
        launch = launch._replace(
            variables=launch.variables | {"no_proxy": hosts, "NO_PROXY": hosts}
        )
    if options.print:
        write(_as_shell_command(launch))
    else:
        _become(launch)


def _parse(arguments: list[str]) -> tuple[Namespace, list[str]]:
    parser = CommandParser(
        "headrace launch",
        description=_DESCRIPTION,
        usage="%(prog)s {claude,codex} [--url URL] [--model NAME] [--print] [-- ARGUMENT ...]",
    )
    parser.add_argument("agent", choices=AGENTS, help="the agent, which must be installed")
    parser.add_argument("--url", help=f"the server (default: {DEFAULT_URL})")
    parser.add_argument("--model", metavar="NAME", help="default: the server's first for chats")
    parser.add_argument("--print", action="store_true", help="show the command, and do not run it")
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    if any(word.startswith(("--api-key", "--api_key")) for word in arguments[:cut]):
        parser.error(f"other users can read a command line, so set {KEY_VARIABLE} instead")
    options, rest = parser.parse_known_args(arguments[:cut])
    if rest:
        parser.error(f"the agent's own arguments, such as {rest[0]!r}, go after --")
    if "@" in (options.url or ""):
        parser.error(f"--url cannot hold a password: set {KEY_VARIABLE} instead")
    return options, arguments[cut + 1 :]


def _ask_server(options: Namespace) -> Target:
    client = AdminClient(options.url, None, takes_folder=False, variable=KEY_VARIABLE)
    model = _try_model(client, options.model)
    card = client.call("GET", f"/v1/models/{quote(model, safe='')}", "max_model_len")
    return Target(server_root(options.url or DEFAULT_URL), model, card["max_model_len"])


def _try_model(client: AdminClient, name: str | None) -> str:
    """A trial loads the model if need be, and is refused with advice if that cannot call tools."""
    trial, has_waited = _TRIAL | {"model": name}, False
    while True:
        try:
            return str(client.call("POST", "/v1/chat/completions", "model", json=trial)["model"])
        except RefusedError as error:
            if error.code != ErrorCode.MODEL_LOADING:
                raise StartError(f"the server refused a trial chat with a tool: {error}") from None
        if not has_waited:
            print("Waiting for the model to load.", file=sys.stderr)
        has_waited = True
        time.sleep(POLL_SECONDS)


def _as_shell_command(launch: Launch) -> str:
    lines = [
        " ".join(["env", *(f"-u {name}" for name in launch.unset if name in os.environ)]),
        *(f"{name}={shlex.quote(value)}" for name, value in launch.variables.items()),
        _wrapped(launch.command),
    ]
    # The shell sets this one, so the key is neither shown nor an argument of env's.
    key = f'{launch.key_variable}="${{{KEY_VARIABLE}:-{_NO_KEY}}}"'
    return " \\\n  ".join([key, *lines]) + "\n"


def _wrapped(command: list[str]) -> str:
    return " ".join(f"\\\n    {w}" if w == "-c" else shlex.quote(w) for w in command)


def _become(launch: Launch) -> None:
    kept = {name: value for name, value in os.environ.items() if name not in launch.unset}
    key = os.environ.get(KEY_VARIABLE, "").strip() or _NO_KEY
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and its heirs would too
    try:
        os.execvpe(
            launch.command[0], launch.command, kept | launch.variables | {launch.key_variable: key}
        )
    except OSError as error:
        raise StartError(f"cannot run `{launch.command[0]}`: {error.strerror}") from None
