"""POST /v1/embeddings."""

import json
from typing import Any, Literal

from gateway.api.core.body import convert
from gateway.api.core.builder import GenerationBuilder
from gateway.api.core.chat.conversation import Conversation
from gateway.api.core.context import RequestContext
from gateway.api.core.reply import Reply
from gateway.api.core.route import Access, inference_route
from gateway.api.core.sampling import Phrase
from gateway.api.dialects.pooling.common import (
    Inputs,
    PoolingEncoder,
    PoolingRequest,
    pooled,
    take_inputs,
)
from gateway.api.dialects.pooling.packing import ByteOrder, NumberType, numbers, packed
from gateway.requests.generation import TokenUsage
from shared.capabilities import Pooler
from shared.errors import invalid
from shared.sampling import Pooling

# Cohere's, Voyage's and NVIDIA's words for the two sides of a search.
_SIDES: dict[str, Literal["query", "document"]] = {
    **dict.fromkeys(("query", "search_query"), "query"),
    **dict.fromkeys(("document", "search_document", "passage"), "document"),
}


class EmbeddingRequest(PoolingRequest, kw_only=True):
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: NumberType = "float32"
    endianness: ByteOrder = "native"
    dimensions: int | None = None
    input_type: Phrase | None = None


@inference_route(
    "/v1/embeddings",
    Access.KEY,
    body=(Inputs, EmbeddingRequest),
    other_body=(Conversation, EmbeddingRequest),
    task="embed",
)
async def create_embeddings(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Embed texts."""
    served, model = context.take_model(fields)
    prompts = await take_inputs(fields, served, model)
    body = convert(fields, EmbeddingRequest)
    _check_dimensions(body.dimensions, served.dispatcher.require_engine().pooler)
    if body.input_type and body.input_type not in _SIDES:
        raise invalid("input_type", "`input_type` is query or document. See also `prompt_name`.")
    side = _SIDES.get(body.input_type or "")
    pooling = Pooling("embed", body.dimensions, body.use_activation, input_type=side)
    request_id = f"embd-{body.request_id or context.request_id}"
    builder = GenerationBuilder(context, served, model, request_id, body, prompts)
    if body.encoding_format.startswith("bytes"):
        return _Binary(builder, pooling, body)

    def present(vectors: list[bytes]) -> dict[str, Any]:
        # In JSON, msgspec writes bytes as base64.
        embeddings = (
            _packed(vectors, body) if body.encoding_format == "base64" else map(numbers, vectors)
        )
        data = [
            {"object": "embedding", "index": index, "embedding": embedding}
            for index, embedding in enumerate(embeddings)
        ]
        return {"object": "list", "data": data}

    return pooled(builder, pooling, present)


class _Binary(Reply):
    """The vectors one after another. With `bytes`, a header says where each lies, as in vLLM."""

    content_type = b"application/octet-stream"

    def __init__(
        self, builder: GenerationBuilder, pooling: Pooling, body: EmbeddingRequest
    ) -> None:
        encoder = PoolingEncoder(builder, pooling, self._describe)
        super().__init__(encoder.generation, encoder)
        self._body = body
        self._vectors = self._metadata = b""

    async def whole(self) -> tuple[bytes, TokenUsage]:
        described, usage = await super().whole()
        self._metadata = json.dumps(json.loads(described)).encode()  # a header is ASCII
        return self._vectors, usage

    def _own_headers(self) -> list[tuple[bytes, bytes]]:
        has_metadata = self._body.encoding_format == "bytes"
        return super()._own_headers() + [(b"metadata", self._metadata)] * has_metadata

    def _describe(self, vectors: list[bytes]) -> dict[str, Any]:
        self._vectors = b"".join(_packed(vectors, body := self._body))
        size = len(self._vectors) // len(vectors)
        shape = [len(vectors[0]) // 4]
        form = {"embed_dtype": body.embed_dtype, "endianness": body.endianness, "shape": shape}
        places = range(len(vectors))
        return {
            "data": [{"index": n, "start": n * size, "end": (n + 1) * size, **form} for n in places]
        }


def _packed(vectors: list[bytes], body: EmbeddingRequest) -> list[bytes]:
    return [packed(vector, body.embed_dtype, body.endianness) for vector in vectors]


def _check_dimensions(count: int | None, pooler: Pooler | None) -> None:
    assert pooler
    if count is None or count == pooler.size:
        return
    if pooler.sizes and count not in pooler.sizes:
        raise invalid("dimensions", f"This model's `dimensions` are one of {pooler.sizes}.")
    if not 1 <= count <= pooler.size:
        raise invalid("dimensions", f"This model's `dimensions` run from 1 to {pooler.size}.")
