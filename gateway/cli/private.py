"""The settings of a server that a command starts for its own use."""

import secrets
from dataclasses import replace
from pathlib import Path

from gateway.settings import KeySettings, ServeSettings


def private_settings(settings: ServeSettings, batch_store: Path) -> ServeSettings:
    """It is on loopback, with a key that only this process knows."""
    return replace(
        settings,
        host="127.0.0.1",
        port=0,
        uds=None,
        tls=None,
        has_access_log=False,
        keys=[KeySettings("batch", secrets.token_hex())],
        admin_networks=[],
        shutdown_timeout=0,
        batches=replace(settings.batches, folder=batch_store, is_folder_chosen=True),
    )
