"""What `headrace serve` was asked to do."""

from dataclasses import dataclass
from pathlib import Path

from shared.settings import EngineSettings


@dataclass(frozen=True)
class ServeSettings:
    engine: EngineSettings
    host: str
    port: int
    served_model_names: list[str]
    max_num_queued_reqs: int
    state_dir: Path
