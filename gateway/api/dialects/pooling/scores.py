"""POST /score and /rerank. A cross-encoder reads each pair, and an embedder each text."""

from collections.abc import Callable
from operator import mul
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import encode

from gateway.api.core.body import convert, take
from gateway.api.core.builder import GenerationBuilder, check_copies
from gateway.api.core.chat.conversation import ChatMessage, Conversation, chat_prompt
from gateway.api.core.context import RequestContext
from gateway.api.core.options import check_raw_fields
from gateway.api.core.reply import Reply
from gateway.api.core.route import Access, inference_route
from gateway.api.core.sampling import Count
from gateway.api.dialects.pooling.common import MAX_INPUTS, PoolingRequest, pooled
from gateway.api.dialects.pooling.packing import numbers
from gateway.models.served_model import ServedModel
from shared.errors import invalid, unsupported
from shared.prompts import Passages, Prompt
from shared.sampling import Pooling

# vLLM's names for the two sides of /score.
_SIDES = {"queries": ("text_1", "data_1"), "documents": ("text_2", "data_2", "items")}


class Document(Struct):
    """As Cohere's and Jina's clients may send one."""

    text: str


_Texts = str | Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_INPUTS)]


class Pairs(Struct):
    queries: _Texts
    documents: _Texts


class Ranking(Struct):
    query: str
    documents: _Texts
    top_n: Count = 0
    return_documents: bool = True


class ScoringRequest(PoolingRequest, kw_only=True):
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


@inference_route("/v1/score", Access.KEY, body=(Pairs, ScoringRequest), task="score")
@inference_route("/score", Access.KEY, body=(Pairs, ScoringRequest), task="score")
async def score(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Score pairs of texts."""
    for side, others in _SIDES.items():
        for name in fields.keys() & others:
            if side in fields:
                raise invalid(name, f"`{name}` is another name for `{side}`, and one is enough.")
            fields[side] = fields.pop(name)
    pairs = take(fields, Pairs)
    queries, documents = _texts(pairs.queries), _texts(pairs.documents)
    if len(queries) not in (1, len(documents)):
        raise invalid("queries", "`queries` must be one text, or as many as `documents`.")

    def present(scores: list[float]) -> dict[str, Any]:
        data = [{"index": i, "object": "score", "score": value} for i, value in enumerate(scores)]
        return {"object": "list", "data": data}

    return await _scored(context, fields, queries, documents, present)


@inference_route("/v2/rerank", Access.KEY, body=(Ranking, ScoringRequest), task="score")
@inference_route("/v1/rerank", Access.KEY, body=(Ranking, ScoringRequest), task="score")
@inference_route("/rerank", Access.KEY, body=(Ranking, ScoringRequest), task="score")
async def rerank(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Rank documents for a query."""
    ranking = take(fields, Ranking)
    documents = _texts(ranking.documents)

    def present(scores: list[float]) -> dict[str, Any]:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: ranking.top_n or None]
        results = []
        for index in best:
            shown = {"document": {"text": documents[index]}} if ranking.return_documents else {}
            results.append({"index": index, "relevance_score": scores[index], **shown})
        return {"results": results}

    return await _scored(context, fields, [ranking.query], documents, present)


async def _scored(
    context: RequestContext,
    fields: dict[str, Any],
    queries: list[str],
    documents: list[str],
    present: Callable[[list[float]], dict[str, Any]],
) -> Reply:
    served, model = context.take_model(fields)
    check_raw_fields(fields, disabled=frozenset())
    body = convert(fields, ScoringRequest)
    reads_pairs = "score" in served.dispatcher.require_engine().tasks
    has_template = reads_pairs and bool(served.config.chat.chat_template)
    _refuse_unused(body, has_template)
    builder = GenerationBuilder(
        context, served, model, f"score-{body.request_id or context.request_id}", body, []
    )
    if not reads_pairs:
        builder.prompts += [
            Passages([text], [body.max_tokens_per_query], "query") for text in queries
        ]
        builder.prompts += [
            Passages([text], [body.max_tokens_per_doc], "document") for text in documents
        ]
        pooling = Pooling("embed", use_activation=True)
        names = [f"queries[{n}]" for n in range(len(queries))] if len(queries) > 1 else ["query"]
        names += [f"documents[{n}]" for n in range(len(documents))]
        return pooled(builder, pooling, lambda v: present(_cosines(v, len(queries))), names)
    if len(queries) == 1:
        check_copies("query", len(queries[0]), len(documents))
    check_copies(
        "instruction", len(encode([body.instruction, body.chat_template_kwargs])), len(documents)
    )
    for index, document in enumerate(documents):
        pair = [queries[index % len(queries)], document]
        builder.prompts.append(
            await _templated(pair, body, served, model)
            if has_template
            else Passages(pair, [body.max_tokens_per_query, body.max_tokens_per_doc])
        )
    pooling = Pooling("classify", use_activation=body.use_activation)
    return pooled(builder, pooling, lambda vectors: present([numbers(v)[0] for v in vectors]))


def _refuse_unused(body: ScoringRequest, has_template: bool) -> None:
    limits, variables = (
        ("max_tokens_per_query", "max_tokens_per_doc"),
        ("instruction", "chat_template_kwargs"),
    )
    for name in limits if has_template else variables:
        if getattr(body, name):
            fault = "cannot be used with" if has_template else "needs a cross-encoder with"
            raise unsupported(name, f"`{name}` {fault} a --chat-template.")


async def _templated(
    pair: list[str], body: ScoringRequest, served: ServedModel, model: str
) -> Prompt:
    """A reranker made from a language model wants its pair inside a prompt."""
    instruction = {"instruction": body.instruction} if body.instruction else {}
    conversation = Conversation(
        messages=[ChatMessage("query", pair[0]), ChatMessage("document", pair[1])],
        add_generation_prompt=False,
        add_special_tokens=True,
        chat_template_kwargs=instruction | body.chat_template_kwargs,
    )
    return await chat_prompt(conversation, served, model)


def _cosines(vectors: list[bytes], query_count: int) -> list[float]:
    """The vectors have length 1, and the queries' come first."""
    queries = list(map(numbers, vectors[:query_count]))
    return [
        sum(map(mul, queries[index % query_count], numbers(document)))
        for index, document in enumerate(vectors[query_count:])
    ]


def _texts(given: str | list[str | Document]) -> list[str]:
    items = [given] if isinstance(given, str) else given
    return [item if isinstance(item, str) else item.text for item in items]
