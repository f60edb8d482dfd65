"""The engine's flags, as vLLM's own parser reads them, with Headrace's defaults and limits."""

import os
import secrets
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from engine_worker.engines.flags import parse_flags
from engine_worker.processing.pooling.settings import saved_activation
from shared.errors import StartError
from shared.settings import EngineSettings

# It gives the same default batch sizes as `vllm serve`.
USAGE = UsageContext.OPENAI_API_SERVER

_SEED_STRIDE = 0x9E3779B9  # so that no worker under one --seed repeats another under the next


def engine_args(settings: EngineSettings) -> Any:
    # The core has a process already. In one of vLLM's, its scheduler would be out of reach.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # As under `vllm serve`. vLLM cannot bind a forked rank to its NUMA node.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(
        model=settings.model, scheduling_policy="priority", seed=secrets.randbits(32)
    )
    args = EngineArgs.from_cli_args(parse_flags("vllm", parser, settings.flags))
    if args.data_parallel_size > 1:
        raise StartError("--data-parallel-size is not supported: use --replicas")
    if args.scheduling_policy != "priority":
        raise StartError("--scheduling-policy must be priority, which puts chats before bulk work")
    if args.skip_tokenizer_init:
        raise StartError("--skip-tokenizer-init is not supported: answers are sent as text")
    args.seed = (args.seed + settings.worker * _SEED_STRIDE) % 2**32
    if settings.adapters:
        args.enable_lora = True
    activation = saved_activation(settings.model, args.revision)
    if activation and isinstance(args.hf_overrides, dict):  # vLLM looks only in config.json
        args.hf_overrides.setdefault("sentence_transformers", {"activation_fn": activation})
    if settings.weight_sync_timeout:
        if args.worker_extension_cls:
            raise StartError("--enable-rl cannot be used with --worker-extension-cls")
        args.worker_extension_cls = f"{__package__}.training.WorkerExtension"
    args.disable_log_stats = True  # only `LLMEngine.step()` would read them
    return args
