"""The flags for replicas on other machines, and the settings that they make."""

import difflib
import math
from argparse import ArgumentTypeError, Namespace
from typing import Any
from urllib.parse import urlsplit

from gateway.cli import values
from gateway.settings import LinkSettings, ModelSettings, RaySettings
from shared.errors import StartError

_ANY_ADDRESS = "tcp://0.0.0.0:0"
_GUARDS = (
    *("--api-key", "--admin-key", "--admin-networks"),
    *("--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs", "--ssl-cert-reqs"),
)


def add_link(add: Any, role: str) -> None:
    meaning = f"{role}.key, from `headrace link-keys`"
    add("--link-key", type=values.path, metavar="FILE", help=meaning)
    add(
        "--link-timeout",
        type=values.ample_seconds,
        default=5,
        metavar="S",
        help="end a link between front and worker that is silent so long (default: %(default)s)",
    )


def add_remote(add: Any) -> None:
    add(
        "--accept-workers",
        type=address,
        metavar="ADDRESS",
        help="where `headrace worker` may join, such as tcp://0.0.0.0:8001",
    )
    add_link(add, "front")
    add("--ray-address", metavar="ADDRESS", help="have this Ray cluster place the replicas")
    add(
        "--ray-resources",
        type=_resources,
        metavar="JSON",
        help='for each replica (default: {"CPU": 1}, and "GPU": 1 if the cluster has any)',
    )


def ray_settings(args: Namespace) -> RaySettings | None:
    if not args.ray_address:
        if args.ray_resources is not None:
            raise StartError("--ray-resources needs --ray-address")
        if not args.replicas and not args.accept_workers:
            raise StartError("--replicas must be at least 1, unless --accept-workers is set")
        return None
    if not args.replicas:
        raise StartError("--replicas must be at least 1 with --ray-address")
    if args.gpus:
        raise StartError("with --ray-address Ray picks the GPUs: use --ray-resources, not --gpus")
    return RaySettings(args.ray_address.strip(), args.replicas, args.ray_resources)


def link_settings(args: Namespace, models: list[ModelSettings]) -> LinkSettings | None:
    has_ray = any(model.ray for model in models)
    if any(m.pool.is_spread and m.pool.engine.weight_sync_timeout for m in models):
        raise StartError("--enable-rl needs all of its model's replicas on this machine")
    if args.link_key and has_ray:
        raise StartError("--link-key cannot go with --ray-address, which makes its own keys")
    if not has_ray and bool(args.accept_workers) != bool(args.link_key):
        raise StartError("--accept-workers and --link-key go together: see `headrace link-keys`")
    if not has_ray and not args.accept_workers:
        return None
    return LinkSettings(args.accept_workers or _ANY_ADDRESS, args.link_key, args.link_timeout)


def refuse_mistyped_guards(engine_flags: list[str]) -> None:
    """With no engine here to refuse such a flag, the server would run unguarded."""
    for flag in [word.partition("=")[0] for word in engine_flags if word.startswith("-")]:
        if meant := difflib.get_close_matches(flag.lower(), _GUARDS, 1, cutoff=0.8):
            raise StartError(f"there is no flag {flag}; did you mean {meant[0]}?")


def address(text: str) -> str:
    text = text.strip().rstrip("/")
    try:
        url = urlsplit(text if "://" in text else f"tcp://{text}")
        if url.scheme == "tcp" and url.port is not None and not (url.path or url.username):
            host = "0.0.0.0" if url.hostname in (None, "*") else str(url.hostname)
            host.encode("idna")  # as a look-up would, which refuses an empty or overlong label
            return f"tcp://[{host}]:{url.port}" if ":" in host else f"tcp://{host}:{url.port}"
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not tcp://HOST:PORT")


def _resources(text: str) -> dict[str, float]:
    resources = {}
    for name, amount in values.json_object(text).items():
        if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            raise ArgumentTypeError(f"{name!r} needs a number")
        resources[name.upper() if name.upper() in ("CPU", "GPU") else name] = float(amount)
    return resources
