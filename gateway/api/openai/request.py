"""The request fields that chat and completions share, and the jobs that they ask for."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.api.options import settle_sampling
from gateway.api.service import Service
from gateway.queue.generation import Generation
from shared.errors import invalid, unsupported
from shared.prompts import Prompt
from shared.sampling import OPTIONS

MAX_SEQUENCES = 1024

Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
TokenCount = Annotated[int, Meta(ge=1, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=256)]
LogitBias = dict[Int32, Annotated[float, Meta(ge=-100, le=100)]]

# Options of OpenAI or vLLM that are not built, with the values that ask for nothing.
_NOT_BUILT: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "echo": (False,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "return_token_ids": (False,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "prompt_embeds": (),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationRequest(Struct, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    logit_bias: Annotated[LogitBias, Meta(max_length=1024)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=32)] | None = None
    stop_token_ids: Annotated[list[Int32], Meta(max_length=64)] | None = None
    ignore_eos: bool | None = None
    user: str | None = None  # it identifies the caller's own user, and changes no answer

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def generation(self, service: Service, prompts: list[Prompt]) -> Generation:
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise invalid("n", f"`n` times the number of prompts may be at most {MAX_SEQUENCES}.")
        sampling = settle_sampling(self._options(), service.dispatcher.require_engine())
        return Generation(service.dispatcher, prompts, sampling, n=self.n, streamed=self.stream)

    def _options(self) -> dict[str, Any]:
        options = {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.stop is not None:
            stops = [self.stop] if isinstance(self.stop, str) else self.stop
            options["stop"] = [stop for stop in stops if stop]
        # vLLM's clients write -1 for "off".
        if self.top_k == -1:
            options["top_k"] = 0
        if self.seed == -1:
            del options["seed"]
        return options


def refuse_unbuilt(fields: dict[str, Any], **more: tuple[Any, ...]) -> None:
    """Remove the options that are not built, and refuse any that asks for something."""
    for table in (_NOT_BUILT, more):
        for name in fields.keys() & table.keys():
            if fields.pop(name) not in table[name]:
                raise unsupported(name, f"`{name}` is not supported.")
