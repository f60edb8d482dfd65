"""`load` and `sweep` drive a running server. The other commands start their own, on loopback."""

import argparse
import signal
import sys

import aiohttp

from bench import trials
from bench.compare.command import add_compare
from bench.errors import BenchError
from bench.load.commands import add_load, add_sweep

# Each adds its flags to a parser, and has its summary as its docstring.
COMMANDS = {
    "load": add_load,
    "sweep": add_sweep,
    "compare": add_compare,
    "ceiling": trials.add_ceiling,
    "mixed": trials.add_mixed,
    "batch-speed": trials.add_batch_speed,
    "batch-order": trials.add_batch_order,
    "batch-table": trials.add_batch_table,
    "batch-scale": trials.add_batch_scale,
    "key-scale": trials.add_key_scale,
    "fairness": trials.add_fairness,
    "overload": trials.add_overload,
    "routing": trials.add_routing,
    "chaos": trials.add_chaos,
    "failover": trials.add_failover,
    "weight-update": trials.add_weight_update,
    "turns": trials.add_turns,
    "churn": trials.add_churn,
    "quick-start": trials.add_quick_start,
    "paused-batch": trials.add_paused_batch,
}


def run_bench(program: str, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, add_flags in COMMANDS.items():
        add_flags(commands.add_parser(name, help=add_flags.__doc__, description=add_flags.__doc__))
    args = parser.parse_args(arguments or ["--help"])
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(ending, signal.default_int_handler)  # so that its servers are stopped
    try:
        return args.run(args) or 0
    except (BenchError, aiohttp.ClientError, OSError) as error:
        print(f"bench: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
