"""How each server is started, with the settings that make it fastest."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from bench.compare.setup import Setup
from bench.servers import ServerProcess, running

_VLLM = ["vllm", "serve", "{model}", "--disable-uvicorn-access-log", "--disable-log-stats"]
_FAST_TOKENIZER = {"VLLM_USE_FASTOKENS": "1"}  # the one that Headrace and the Rust front use


@dataclass(frozen=True)
class Launcher:
    label: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def for_embedders(self) -> "Launcher":
        """With its faster tokenizer, vLLM cannot load a BERT model."""
        kept = self.environment.items() - _FAST_TOKENIZER.items()
        return replace(self, environment=dict(kept))

    @contextlib.contextmanager
    def start(
        self, setup: Setup, *flags: str, waits_for_spare: bool = True
    ) -> Iterator[ServerProcess]:
        command = [word.format(model=setup.model, engine=setup.engine) for word in self.command]
        environment = setup.environment | self.environment
        with running([*command, *flags, *setup.flags], setup.bin_dir, environment) as server:
            if waits_for_spare:  # its imports are a part of the start
                server.wait_until_quiet()
            yield server


HEADRACE = Launcher(
    "headrace", ["headrace", "serve", "{model}", "--engine", "{engine}", "--disable-access-log"]
)
VLLM = Launcher("vllm serve", _VLLM, _FAST_TOKENIZER)
PEERS = {
    "vllm": VLLM,
    "vllm-stock": Launcher("vllm serve, stock tokenizer", _VLLM),
    # With cores to spare, one Python front is what limits it.
    "vllm-4": Launcher(
        "vllm serve, 4 fronts", [*_VLLM, "--api-server-count", "4"], _FAST_TOKENIZER
    ),
    "rust": Launcher("vllm serve, Rust front", _VLLM, {"VLLM_USE_RUST_FRONTEND": "1"}),
    "transformers": Launcher(
        "transformers serve",
        ["transformers", "serve", "{model}", "--continuous-batching", "--log-level", "warning"],
    ),
}
