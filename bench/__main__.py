"""`python -m bench` is `headrace bench`."""

import sys

from bench.command import run_bench

if __name__ == "__main__":
    sys.exit(run_bench("python -m bench", sys.argv[1:]))
