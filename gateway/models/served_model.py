"""One model as the routes see it: its names, the operator's rules, its queue and its workers."""

import hashlib
import json
import time
from pathlib import Path

import msgspec

from gateway.config.schema import ModelConfig, ServerConfig
from gateway.config.values import state_dir
from gateway.models.training.weight_sync import WeightSync
from gateway.quota import KeyCount
from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.residency import Demand
from gateway.supervisor.client import SupervisorClient
from gateway.workers.replica_set import ReplicaSet
from shared.adapters import AdapterFiles
from shared.settings import EngineSettings, ParserSettings, PromptPolicy

# Longer than a batch waits before it tries a row again.
ASKING_SECONDS = 1
# In one request. A trainer asks for all of a step's rollouts at once.
MAX_SEQUENCES, MAX_ROLLOUTS = 1024, 32_768


class ServedModel:
    def __init__(
        self,
        config: ModelConfig,
        server: ServerConfig,
        supervisor: SupervisorClient,
        tenants: KeyCount,
    ) -> None:
        self.config = config
        self.name = config.names[0]
        # By name. Those of the config have no files here, as each worker loads them at its start.
        self.adapters: dict[str, AdapterFiles | None] = dict.fromkeys(config.adapters)
        self.created = int(time.time())
        self.disabled_options = frozenset(config.requests.disable_options)
        is_spread = server.has_remote_workers(config)
        self.dispatcher = Dispatcher(config.queue, tenants, is_spread)
        self.replicas = ReplicaSet(self.dispatcher)
        self.settings = engine_settings(config, state_dir(server.general.state_dir))
        self.settings_hash = _hash(self.settings)
        self.early_requests = 0  # that wait to learn what it can do
        self._asked_until = dict.fromkeys((Demand.BULK, Demand.INTERACTIVE), 0.0)
        self.max_sequences = MAX_ROLLOUTS if config.rl.enable_rl else MAX_SEQUENCES
        self.weight_sync = None
        if timeout := self.settings.weight_sync_timeout:
            self.weight_sync = WeightSync(
                self.name, self.replicas, self.dispatcher, supervisor, timeout
            )

    @property
    def takes_images(self) -> bool:
        return "images" in self.dispatcher.require_engine().options

    @property
    def status(self) -> str:
        """`ok`, the code that a request would now get, or its state if it loads on demand."""
        if trouble := self.dispatcher.trouble:
            return trouble.code
        return self.replicas.state if self.dispatcher.is_on_standby else "ok"

    @property
    def is_settled(self) -> bool:
        """Its tasks are known, or it has failed to load."""
        return bool(self.dispatcher.capabilities or self.replicas.failure)

    def ask_for_load(self, is_bulk: bool) -> None:
        """For work that cannot have jobs until the model is known, and keeps asking."""
        demand = Demand.BULK if is_bulk else Demand.INTERACTIVE
        self._asked_until[demand] = time.monotonic() + ASKING_SECONDS

    def take_demand(self) -> Demand:
        asked = [demand for demand, until in self._asked_until.items() if until > time.monotonic()]
        return max([self.dispatcher.take_demand(), *asked])

    def is_made_for(self, task: str) -> bool:
        return bool((engine := self.dispatcher.capabilities) and task in engine.tasks)

    def can(self, task: str) -> bool:
        """False until the model is loaded. Embeddings can be scored by their cosine."""
        return self.is_made_for(task) or (task == "score" and self.is_made_for("embed"))


def engine_settings(config: ModelConfig, state_folder: Path) -> EngineSettings:
    """What a worker needs of the config."""
    chat, requests = config.chat, config.requests
    templates = [chat.chat_template, *(profile.chat_template for profile in config.profiles.all)]
    return EngineSettings(
        model=config.engine.model,
        engine=config.engine.engine,
        flags=config.engine_flags,
        state_dir=str(state_folder),
        prompts=PromptPolicy(
            requests.max_prompt_tokens,
            requests.truncate_prompt_middle,
            chat.chat_template_content_format,
            chat.trust_control_tokens,
            json.dumps(chat.default_chat_template_kwargs),
        ),
        parsers=ParserSettings(
            chat.tool_call_parser or None,
            chat.tool_parser_plugin or None,
            chat.reasoning_parser or None,
            chat.chat_template,
        ),
        adapters=dict(config.engine.lora_modules),
        chat_templates=list(filter(None, templates)),
        weight_sync_timeout=config.rl.weight_sync_timeout if config.rl.enable_rl else None,
    )


def _hash(engine: EngineSettings) -> str:
    """Of those settings under which a prepared job could go on differently. Records store it."""
    parsers = engine.parsers.tool_call_parser, engine.parsers.reasoning_parser
    facts = engine.model, engine.engine, engine.flags, engine.adapters, parsers
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()
