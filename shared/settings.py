"""What the front tells a worker on its command line."""

from msgspec import Struct

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
LOG_TIME_FORMAT = "%H:%M:%S"

# At Python's default the collector keeps walking the objects of requests still in flight.
GC_THRESHOLD = 20_000


class EngineSettings(Struct, frozen=True):
    model: str
    engine: str = "auto"  # auto, vllm, portable or module:Class
    flags: list[str] = []  # those that the front does not know; the engine parses them


class WorkerSettings(Struct, frozen=True):
    worker: int
    engine: EngineSettings
    socket_dir: str
    log_level: str

    @property
    def command_address(self) -> str:
        return f"ipc://{self.socket_dir}/commands-{self.worker}"


def report_address(socket_dir: str) -> str:
    return f"ipc://{socket_dir}/reports"
