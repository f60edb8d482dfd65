"""The accelerators of this machine. As a program, it prints them as a JSON list."""

import json
import subprocess


def best_device() -> str:
    import torch  # it takes seconds, and a worker with a custom engine may not need it

    if torch.cuda.is_available():  # also AMD's, in torch's ROCm build
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def has_nvidia_gpu() -> bool:
    """The driver is asked, since a CPU build of torch would not see one."""
    try:
        return subprocess.check_output(["nvidia-smi", "-L"], timeout=30).startswith(b"GPU ")
    except (OSError, subprocess.SubprocessError):
        return False


def describe_devices() -> list[str]:
    import torch

    if (device := best_device()) == "cuda":
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus]
    if device == "mps":
        return ["Apple GPU"]
    unusable = ["an NVIDIA GPU that torch cannot use"] if has_nvidia_gpu() else []
    return [f"CPU with {torch.backends.cpu.get_cpu_capability()}", *unusable]


if __name__ == "__main__":
    print(json.dumps(describe_devices()))
