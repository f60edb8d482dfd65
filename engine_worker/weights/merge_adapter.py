"""A program that takes ADAPTER OUT DTYPE TRUST, and prints the reason if it fails."""

import json
import sys
from pathlib import Path
from typing import Any

from peft import AutoPeftModelForCausalLM, PeftConfig
from transformers import AutoTokenizer

from engine_worker.engines.model_files import saved_json


def merge(adapter: str, out: str, dtype: str, trust_remote_code: bool) -> None:
    model = AutoPeftModelForCausalLM.from_pretrained(
        adapter, dtype=dtype, trust_remote_code=trust_remote_code
    )
    model.merge_and_unload().save_pretrained(out)
    # An adapter that was trained with new tokens or a new template brings its own tokenizer.
    has_own = Path(adapter, "tokenizer_config.json").exists()
    source: Any = (
        adapter if has_own else PeftConfig.from_pretrained(adapter).base_model_name_or_path
    )
    tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    tokenizer.save_pretrained(out)
    if own := saved_json(source, "tokenizer.json", None):  # transformers has saved its own form
        Path(out, "tokenizer.json").write_text(json.dumps(own))


if __name__ == "__main__":
    adapter, out, dtype, trust = sys.argv[1:]
    try:
        merge(adapter, out, dtype, bool(trust))
    except Exception as error:
        print(str(error)[:600] or type(error).__name__)
        sys.exit(1)
