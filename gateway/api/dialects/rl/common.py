"""What the trainers' routes share."""

from functools import partial
from ipaddress import IPv6Address, ip_address
from typing import Annotated

from msgspec import Meta
from starlette.responses import JSONResponse

from gateway.api.core.context import RequestContext
from gateway.api.core.route import route
from gateway.models.served_model import ServedModel
from gateway.models.training.weight_sync import TrainingState, WeightSync
from shared.errors import ErrorCode, RequestError, invalid

# However many replicas it has, the server is one rank of a trainer's group.
SERVER_RANKS = 1

Port = Annotated[int, Meta(ge=1, le=65535)]

rl_route = partial(
    route,
    is_enabled=lambda config: any(model.rl.enable_rl for model in config.models),
    hint="It comes with --enable-rl.",
)


def trained_model(context: RequestContext) -> ServedModel:
    return next(served for served in context.app.models if served.weight_sync)


def sync_of(context: RequestContext) -> WeightSync:
    sync = trained_model(context).weight_sync
    assert sync
    return sync


def can_join(context: RequestContext) -> bool:
    return not context.app.config.has_remote_workers(trained_model(context).config)


def require_joinable(context: RequestContext) -> None:
    if not can_join(context):
        raise RequestError(
            ErrorCode.CONFLICT,
            "A group's weights reach no worker on another machine. Use /update_weights_from_disk, "
            "or an adapter.",
        )


def require_group(state: TrainingState, path: str) -> None:
    if absence := state.group.absence:
        raise RequestError(ErrorCode.CONFLICT, f"Call {path} first, as {absence}.")


def require_unbroken(state: TrainingState, path: str) -> None:
    if state.breakage:
        text = f"The update was thrown away, as {state.breakage}. Begin again with {path}."
        raise RequestError(ErrorCode.CONFLICT, text)


def own_address(asked: str, reached: str) -> str:
    """TRL asks for every interface, and needs only the one by which it reached the server."""
    host = {"0.0.0.0": reached, "localhost": "127.0.0.1"}.get(asked, asked)
    try:
        address = ip_address(host)
    except ValueError:
        raise invalid(
            "host", "`host` must be 0.0.0.0, or an IPv4 address of this server."
        ) from None
    if isinstance(address, IPv6Address):
        if not (address.ipv4_mapped or address.is_loopback):
            raise invalid("host", "The group needs an IPv4 address as its `host`.")
        return str(address.ipv4_mapped or "127.0.0.1")
    return host


def message(text: str) -> JSONResponse:
    return JSONResponse({"message": text})
