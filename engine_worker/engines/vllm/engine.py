"""The `Engine` protocol on vLLM."""

import msgspec
from vllm import SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.renderers import ChatParams

from engine_worker.engines.protocol import Sampled
from engine_worker.engines.vllm.core import Core
from engine_worker.generation_config import eos_token_ids
from engine_worker.planning import Planner
from engine_worker.text.codec import codec_for
from shared.capabilities import Capabilities
from shared.errors import StartError, invalid
from shared.prompts import ChatPrompt, Message, Prompt
from shared.sampling import OPTIONS, Sampling
from shared.settings import EngineSettings
from shared.wire import Load, Plan


class VllmEngine:
    def __init__(self, settings: EngineSettings) -> None:
        self._core = Core(settings)
        if "generate" not in self._core.tasks:
            raise StartError(f"{settings.model!r} is not a model that generates text")
        model = self._core.config.model_config
        self.capabilities = Capabilities(
            engine="vllm",
            model=settings.model,
            tasks=frozenset({"completion", "chat"} if self._can_chat() else {"completion"}),
            options=OPTIONS,
            max_model_len=model.max_model_len,
            max_num_seqs=self._core.config.scheduler_config.max_num_seqs,
            vocab_size=model.get_vocab_size(),
            sampling_defaults=model.get_diff_sampling_param(),
        )
        renderer = self._core.renderer
        self.codec = codec_for(renderer.get_tokenizer())
        self.eos_token_ids = eos_token_ids(
            model.try_get_generation_config(), renderer.get_eos_token_id()
        )
        self._planner = Planner(self.capabilities, self.codec, self._render)

    def prepare(self, prompt: Prompt, sampling: Sampling) -> Plan:
        try:
            plan = self._planner.plan(prompt, sampling)
            self._core.make_request(0, plan.prompt_ids, _params(sampling, plan.max_tokens))
        except (VLLMClientError, ValueError) as error:
            raise invalid(getattr(error, "parameter", None), str(error)) from error
        return plan

    def add(self, key: int, plan: Plan, delivered_ids: list[int]) -> None:
        sampling = plan.sampling
        if delivered_ids and (
            sampling.seed is not None or sampling.presence_penalty or sampling.frequency_penalty
        ):
            raise ValueError("vLLM would restart this job's seed or penalty counts")
        params = _params(sampling, plan.max_tokens - len(delivered_ids))
        self._core.add(self._core.make_request(key, plan.prompt_ids + delivered_ids, params))

    def abort(self, keys: list[int]) -> None:
        self._core.abort(keys)

    def step(self) -> list[Sampled]:
        return self._core.step()

    def load(self) -> Load:
        return self._core.load()

    def close(self) -> None:
        self._core.close()

    def _can_chat(self) -> bool:
        """vLLM looks for a template in several places, so the simplest test is to use it."""
        try:
            self._render(ChatPrompt([Message("user", "Hello")]))
        except (VLLMClientError, ValueError):
            return False
        return True

    def _render(self, chat: ChatPrompt) -> str | list[int]:
        params = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False})
        messages = msgspec.to_builtins(chat.messages)
        _, prompt = self._core.renderer.render_messages(messages, params)
        rendered: str | list[int] = prompt.get("prompt_token_ids") or prompt["prompt"]
        return rendered


def _params(sampling: Sampling, max_tokens: int) -> SamplingParams:
    return SamplingParams(
        max_tokens=max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=sampling.seed,
        logit_bias=sampling.logit_bias or None,
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        detokenize=False,
        skip_clone=True,  # nothing else holds these parameters
    )
