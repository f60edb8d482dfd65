"""Turns whatever stopped a model from loading into its cause and the next step.

It goes by the text of the whole traceback. Libraries wrap each other's errors, and an error from
the core's process arrives only as text.
"""

import re
import traceback
from pathlib import Path

from shared.errors import StartError

MAX_REASON_CHARS = 600

_LESS_GPU_MEMORY = (
    "Stop other programs on the GPU, lower --max-model-len or --max-num-seqs, choose a quantized "
    "or smaller model, or spread it over GPUs with --tensor-parallel-size"
)
# The first that matches counts. `{reason}` is the error's own text.
_ADVICE = {
    r"No space left on device|Disk quota exceeded|Not enough free disk space": (
        "the disk is full. Free some space, or set HF_HOME to a folder on a larger disk"
    ),
    r"GatedRepoError|access a gated repo": (
        "it is gated. Accept its terms at https://huggingface.co/{model}, and then run "
        "`hf auth login` or set HF_TOKEN"
    ),
    r"RevisionNotFoundError|not a valid git identifier": (
        "the hub has no such --revision of it. Check its spelling"
    ),
    r"RepositoryNotFoundError|not a valid model identifier": (
        "there is no such folder, and no such model on the hub. Check its spelling. If it is "
        "private, run `hf auth login` or set HF_TOKEN"
    ),
    r"LocalEntryNotFoundError|OfflineModeIsEnabled|ConnectError|ConnectTimeout|couldn't connect": (
        "it is no folder here, it has not been downloaded, and the hub cannot be reached. Check "
        "its spelling, the network, HTTPS_PROXY and HF_HUB_OFFLINE"
    ),
    r"contains custom code": (
        "it comes with code of its own. If you trust its authors, pass --trust-remote-code"
    ),
    r"Free memory on device": (
        "too little of the GPU's memory is free. Stop other programs on the GPU, or lower "
        "--gpu-memory-utilization. The engine said: {reason}"
    ),
    r"(CUDA|HIP|MPS backend) out of memory|No available memory for the cache blocks": (
        f"it does not fit in the GPU's memory. {_LESS_GPU_MEMORY}. The engine said: {{reason}}"
    ),
    r"KV cache is needed, which is larger": (
        "one full context does not fit in the KV cache. Lower --max-model-len, or pass "
        "--max-model-len auto. The engine said: {reason}"
    ),
    r"\bMemoryError|[Cc]an(not|'t) allocate memory": (
        "this machine ran out of memory. Stop other programs, pass --dtype bfloat16, or choose a "
        "smaller model"
    ),
    r"SafetensorError": (
        "a file of its weights is damaged or cut short. Download or copy it again ({reason})"
    ),
}
_GGUF = (
    "it is in llama.cpp's GGUF format, which this engine does not read. Serve the model that it "
    "was made from, whose weights are .safetensors files. Its page on the hub names that"
)
_OTHER = "{reason}. If that does not show the cause, --log-level debug shows where it happened"


def explain(error: Exception, model: str) -> str:
    reason = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, StartError):
        return reason
    # Without the lines of source, which may hold the words of other errors.
    lines = "".join(traceback.format_exception(error)).splitlines()
    story = "\n".join(line for line in lines if not line.startswith("  "))
    advice = next((text for sign, text in _ADVICE.items() if re.search(sign, story)), _OTHER)
    if _is_gguf(model):
        advice = _GGUF
    elif Path(model).is_file():
        advice = "it is a file. Give the folder that has the model's config.json"
    elif advice == _OTHER and Path(model).is_dir() and not any(Path(model).glob("*.json")):
        advice = "that folder has no config.json. Give the folder that has it ({reason})"
    reason = reason[:MAX_REASON_CHARS].rstrip(". ")
    return f"cannot load {model!r}: {advice.format(model=model, reason=reason)}"


def _is_gguf(model: str) -> bool:
    if (folder := Path(model)).is_dir():
        return any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors"))
    return bool(re.search(r"[.-]gguf(:\w+)?$", model, re.IGNORECASE))
