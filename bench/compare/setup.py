"""What all the servers of a comparison have in common, and the flags that choose it."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench import values
from bench.compare.one_layer import write_one_layer_model
from bench.errors import BenchError
from bench.servers import CPU_ENVIRONMENT, ROOT

CPU_VLLM = ROOT / ".venv-vllm"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Setup:
    bin_dir: Path
    model: str
    engine: str
    flags: list[str]
    environment: dict[str, str]


def add_setup_flags(parser: argparse.ArgumentParser, model: str | None, rounds: int = 3) -> None:
    add = parser.add_argument_group("servers").add_argument
    add("--model", default=model, help=f"default: {model or 'one random layer, so costs show'}")
    add("--venv", type=Path, help="that has the servers (default: for vLLM, the tests' CPU build)")
    add("--rounds", type=values.count, default=rounds, metavar="N", help="default: %(default)s")
    add("engine_flags", nargs="*", metavar="-- FLAG", help="further flags, for every server")


@contextlib.contextmanager
def chosen_setup(
    args: argparse.Namespace, flags: list[str], engine: str = "vllm", embeds: bool = False
) -> Iterator[Setup]:
    bin_dir, environment = Path(sys.executable).parent, dict[str, str]()
    if args.venv:
        bin_dir = args.venv / "bin"
    elif engine == "vllm":
        if not CPU_VLLM.exists():
            raise BenchError(
                "give --venv, with Headrace and vLLM in it. In a checkout with no GPU, "
                "tests/vllm_cpu/install makes the default one"
            )
        bin_dir, environment = CPU_VLLM / "bin", CPU_ENVIRONMENT
        flags = [*flags, "--enforce-eager"]
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or f"{folder}/one-layer"
        if args.model is None:
            write_one_layer_model(Path(model), embeds)
        yield Setup(bin_dir, model, engine, [*flags, *args.engine_flags], environment)
