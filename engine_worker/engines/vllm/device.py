"""Whether vLLM can run here, asked without loading its engine."""

from vllm.platforms import current_platform


def has_device() -> bool:
    return not current_platform.is_unspecified()
