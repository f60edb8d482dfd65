"""POST /generate/: many prompts in, and the ids of their answers out."""

from itertools import zip_longest
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import encode
from starlette.requests import Request

from gateway.api.core.body import convert_exactly, read_fields, take
from gateway.api.core.builder import GenerationBuilder, check_copies
from gateway.api.core.chat.attachments import decode_image
from gateway.api.core.context import RequestContext
from gateway.api.core.options import refuse_disabled
from gateway.api.core.reply import Reply
from gateway.api.core.route import Access
from gateway.api.core.sampling import SamplingRequest
from gateway.api.core.structured import MAX_SOURCE_CHARS
from gateway.api.dialects.rl.common import rl_route, sync_of, trained_model
from gateway.requests.generation import Generation, TokenUsage
from gateway.scheduler.events import Delta
from shared.capabilities import Capabilities
from shared.errors import invalid, unsupported
from shared.prompts import Prompt, TextPrompt
from shared.sampling import OPTIONS, Grammar


class Rollout(Struct):
    """Every other field is a sampling option."""

    prompts: Annotated[list[str], Meta(min_length=1)]
    images: list[str | None] = []
    guided_decoding_regex: Annotated[str, Meta(max_length=MAX_SOURCE_CHARS)] = ""
    generation_kwargs: dict[str, Any] = {}


@rl_route("POST", "/generate/", Access.ADMIN, body=(Rollout, SamplingRequest))
async def generate(context: RequestContext, request: Request) -> Reply:
    """Generate rollouts."""
    served, fields = trained_model(context), await read_fields(request)
    rollout = take(fields, Rollout)
    fields |= {name: v for name, v in rollout.generation_kwargs.items() if v is not None}
    refuse_disabled(fields, served.disabled_options)
    body = convert_exactly(fields, SamplingRequest)
    if len(rollout.prompts) * body.n > (most := served.max_sequences):
        raise invalid("n", f"`n` times the number of `prompts` may be at most {most}.")
    options = body.offline_options()
    if regex := rollout.guided_decoding_regex:
        options.setdefault("grammar", Grammar("regex", regex, "guided_decoding_regex"))

    dispatcher = served.dispatcher
    state = await (sync := sync_of(context)).outcome()
    # A trainer that crashes closes its group too, so after that only a whole model is an update.
    await sync.finish(may_be_part=not state.group.absence)
    prompts = _prompts(rollout, body.n, dispatcher.require_engine())
    builder = GenerationBuilder(
        context, served, served.name, context.request_id, body, prompts, body.n
    )
    generation = Generation(builder.validate(options, without_defaults=OPTIONS), body.n)
    return Reply(generation, _RolloutEncoder(generation))


def _prompts(rollout: Rollout, n: int, engine: Capabilities) -> list[Prompt]:
    if rollout.images and len(rollout.images) != len(rollout.prompts):
        raise invalid("images", "`images` must have one entry for each of `prompts`.")
    if any(rollout.images) and "images" not in engine.options:
        raise unsupported("images", f"This model on the {engine.engine} engine takes no `images`.")
    prompts: list[Prompt] = []
    for text, image in zip_longest(rollout.prompts, rollout.images):
        images = [decode_image("images", image)] if image else []
        check_copies("images", sum(len(image.data) for image in images), n)
        prompts.append(TextPrompt(text, images=images))
    return prompts


class _RolloutEncoder:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._answers: list[list[int]] = []

    def whole(self, deltas: list[Delta]) -> bytes:
        self._answers = [delta.output.token_ids for delta in deltas]
        return encode({"completion_ids": self._answers})

    def usage(self) -> TokenUsage:
        return TokenUsage(self._generation.prompt_tokens, 0, sum(map(len, self._answers)))
