"""Assembles the routes, the state that they share and the middleware into an ASGI app.

Importing a module declares its routes.
"""

from pathlib import Path

from starlette.types import ASGIApp

from gateway.api.core.context import AppState
from gateway.api.core.endpoint import Endpoint
from gateway.api.core.route import ROUTES, InferenceRoute
from gateway.api.dialects.anthropic import messages  # noqa: F401
from gateway.api.dialects.batches import batches, files  # noqa: F401
from gateway.api.dialects.batches.owner import KeyOwners
from gateway.api.dialects.openai import chat, completions, models  # noqa: F401
from gateway.api.dialects.pooling import classify, embeddings, scores  # noqa: F401
from gateway.api.dialects.responses import input_items, routes  # noqa: F401
from gateway.api.dialects.responses.stored import conclude
from gateway.api.dialects.rl import control, named_params, rollouts, transfer  # noqa: F401
from gateway.api.dialects.tokens import generate, tokenize  # noqa: F401
from gateway.api.middleware.stack import wrap
from gateway.api.ops import (  # noqa: F401
    adapters,
    admin,
    health,
    keys,
    metrics,
    model_admin,
    openapi,
    page,
    status,
    usage,
)
from gateway.batches.manager import BatchManager
from gateway.config.schema import ServerConfig
from gateway.config.values import state_dir
from gateway.keys.keyring import Keyring
from gateway.keys.manager import KeyManager
from gateway.models.adapters import AdapterManager
from gateway.models.served_model import ServedModel
from gateway.requests.records.store import RecordStore
from gateway.storage.group_commit import GroupCommit
from gateway.storage.record_table import RecordLimits
from gateway.supervisor.client import SupervisorClient
from gateway.supervisor.messages import Databases
from gateway.telemetry.usage import DAY
from gateway.usage.ledger import UsageLedger


def create_app(
    config: ServerConfig,
    supervisor: SupervisorClient,
    databases: Databases,
    is_loopback: bool,
    batch_folder: Path | None = None,
) -> tuple[ASGIApp, AppState]:
    """The caller opens and closes the state's keys, ledger, records and batches."""
    memory, chosen = config.memory, config.general.state_dir
    ledger = UsageLedger(Path(databases.usage), config.access.usage_days * DAY)
    keyring = Keyring(config.keys, ledger.counter)
    served = [ServedModel(model, config, supervisor, keyring.count) for model in config.models]
    manager = KeyManager(
        keyring, config, databases.keys, lambda: [n for s in served for n in s.adapters]
    )
    of_adapters = AdapterManager(served, databases.models, supervisor)
    keyring.on_revoked += [model.dispatcher.admission.forget for model in served]
    enabled = [route for route in ROUTES if route.is_enabled(config)]
    inference_routes = {route.path: route for route in enabled if isinstance(route, InferenceRoute)}
    limits = RecordLimits(
        memory.max_idempotency_bytes
        or (4 * 2**30 if databases.has_records_on_disk else 256 * 2**20),
        keyring.count,
        memory.idempotency_timeout,
        memory.stored_response_days * DAY,
    )
    database = GroupCommit(Path(databases.records), supervisor.front, limits)
    store = RecordStore(database, supervisor, conclude)
    state = AppState(
        config,
        served,
        of_adapters,
        keyring,
        manager,
        ledger,
        enabled,
        inference_routes,
        store,
        supervisor,
    )
    state.batches = BatchManager(
        config.batches,
        batch_folder or state_dir(chosen) / "batches",
        is_folder_chosen=bool(batch_folder or chosen),
        owners=KeyOwners(state),
        supervisor=supervisor,
    )
    return wrap(Endpoint(state), ROUTES, state, is_loopback), state
