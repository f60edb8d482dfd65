"""A model class that vLLM does not know. Only workers import this."""

from vllm.model_executor.models.qwen2_audio import Qwen2AudioForConditionalGeneration


class TinySpeech(Qwen2AudioForConditionalGeneration):
    pass


def register():
    from vllm import ModelRegistry

    ModelRegistry.register_model("TinySpeech", f"{__name__}:TinySpeech")
