"""vLLM's engine core with no server round it, as a process: `FD MODEL [FLAG...]`.

Prompts are tokenized and checked before the clock starts, and answers stay token ids. So it is
the most that any server on this engine could do.
"""

import gc
import itertools
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.inputs import tokens_input
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine

from bench.load.client import Outcome
from bench.load.exchange import Record

_names = map(str, itertools.count())


def main(descriptor: str, model: str, *flags: str) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args = parser.parse_args(["--model", model, "--disable-log-stats", *flags])
    engine = LLMEngine.from_engine_args(
        EngineArgs.from_cli_args(args), usage_context=UsageContext.OPENAI_API_SERVER
    )
    link = Connection(int(descriptor))
    link.send("loaded")
    while True:
        group, bodies, concurrency = link.recv()
        requests = [_request(engine, body) for body in bodies]
        gc.freeze()
        link.send("prepared")
        link.recv()
        link.send(_run(engine.engine_core, group, iter(requests), concurrency))


def _request(engine: Any, body: dict[str, Any]) -> Any:
    ids = engine.renderer.get_tokenizer().apply_chat_template(
        body["messages"], add_generation_prompt=True, return_dict=False
    )
    options = {
        name: body[name] for name in body.keys() & {"max_tokens", "temperature", "ignore_eos"}
    }
    params = SamplingParams(**options, detokenize=False)
    request = engine.input_processor.process_inputs(
        next(_names), tokens_input(ids), params, supported_tasks=("generate",)
    )
    request.external_req_id = request.request_id
    return request


def _run(core: Any, group: str, requests: Iterator[Any], concurrency: int) -> Outcome:
    outcome, running = Outcome(time.monotonic()), dict[str, Record]()
    while True:
        for request in itertools.islice(requests, concurrency - len(running)):
            record = Record(group, time.monotonic(), prompt_tokens=len(request.prompt_token_ids))
            running[request.request_id] = record
            core.add_request(request)
        if not running:
            return outcome
        outputs, now = core.get_output().outputs, time.monotonic()
        for output in outputs:
            record = running[output.request_id]
            record.completion_tokens += len(output.new_token_ids)
            record.events.append(now)
            if output.finish_reason is not None:
                record.ended = now
                outcome.records.append(running.pop(output.request_id))


if __name__ == "__main__":
    main(*sys.argv[1:])
