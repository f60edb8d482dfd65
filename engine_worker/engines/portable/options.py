"""The portable engine's flags. They have vLLM's names and take the same values."""

import argparse

from engine_worker.engines.flags import parse_flags

DTYPES = {
    "float32": "float32",
    "float": "float32",
    "float16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
}
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def parse_options(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--dtype", choices=["auto", *DTYPES], default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--max-model-len", type=length)
    parser.add_argument("--max-num-seqs", type=positive, default=32)
    parser.add_argument("--max-num-batched-tokens", type=positive, default=512)
    parser.add_argument("--kv-cache-memory-bytes", type=positive, default=4 * 2**30)
    parser.add_argument("--revision")
    parser.add_argument("--trust-remote-code", action="store_true")
    return parse_flags("portable", parser, flags)


def positive(text: str) -> int:
    multiple = _MULTIPLES.get(text[-1:])
    value = int(float(text[:-1]) * multiple) if multiple else int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return value


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else positive(text)
