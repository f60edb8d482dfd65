"""Logs what admins do, and who did it."""

import json
import logging
from typing import Any

from starlette.requests import Request

from shared.logs import about

log = logging.getLogger("headrace.admin")
log.setLevel(logging.INFO)  # whatever --log-level is


def log_admin_action(
    request: Request, action: str, target: str | None = None, details: Any = None
) -> None:
    key, client = request.scope["key"].name, request.scope["client"][0]
    fields = {"key": key, "client": client, "action": action, "target": target, "details": details}
    shown = "".join(f" {json.dumps(part)}" for part in (target, details) if part)
    extra = about(request.scope["request_id"], **fields)
    log.info("Admin action by %s from %s: %s%s", key, client, action, shown, extra=extra)


def log_if_admin(request: Request, action: str, target: str) -> None:
    """For what any key may do to its own things, and an admin to everyone's."""
    if request.scope["key"].is_admin:
        log_admin_action(request, action, target)
