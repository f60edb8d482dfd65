"""POST /admin/restart, and who may call such routes."""

import asyncio
from ipaddress import IPv6Address, ip_address

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.service import Service
from shared.errors import ErrorCode, RequestError

# With any of these, the address is a proxy's or a browser's, and says nothing of who is asking.
_ON_BEHALF_OF_ANOTHER = ("forwarded", "x-forwarded-for", "x-real-ip", "origin")


async def restart(service: Service, request: Request) -> JSONResponse:
    _require_admin(service, request)
    service.dispatcher.require_engine()
    if trouble := await asyncio.shield(service.pool.restart()):
        raise RequestError(ErrorCode.RESTART_FAILED, f"The restart stopped, as {trouble}")
    return JSONResponse({"status": "ok"})


def _require_admin(service: Service, request: Request) -> None:
    assert request.client
    address = ip_address(request.client.host)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    if not any(address in network for network in service.settings.admin_networks):
        raise RequestError(ErrorCode.FORBIDDEN, f"{address} is not in --admin-networks.")
    for name in _ON_BEHALF_OF_ANOTHER:
        if name in request.headers:
            message = f"Admin routes take no request from a proxy or a web page ({name} is set)."
            raise RequestError(ErrorCode.FORBIDDEN, message)
