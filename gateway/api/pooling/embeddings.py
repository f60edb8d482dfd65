"""POST /v1/embeddings."""

from typing import Any, Literal

from gateway.api.body import convert
from gateway.api.caller import Caller
from gateway.api.order import Order
from gateway.api.pooling.common import PoolingRequest, numbers, pooled, take_inputs
from gateway.api.reply import Reply
from shared.capabilities import Pooler
from shared.errors import invalid
from shared.sampling import Pooling


class EmbeddingRequest(PoolingRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


async def create_embeddings(caller: Caller, fields: dict[str, Any]) -> Reply:
    service, model = caller.resolve_for("embed", fields.pop("model", None))
    prompts = await take_inputs(fields, service, model)
    body = convert(fields, EmbeddingRequest)
    _check_dimensions(body.dimensions, service.dispatcher.require_engine().pooler)

    def present(vectors: list[bytes]) -> dict[str, Any]:
        # In JSON, msgspec writes bytes as base64.
        embeddings = vectors if body.encoding_format == "base64" else map(numbers, vectors)
        data = [
            {"object": "embedding", "index": index, "embedding": embedding}
            for index, embedding in enumerate(embeddings)
        ]
        return {"object": "list", "data": data}

    request_id = f"embd-{body.request_id or caller.request_id}"
    order = Order(caller, service, model, request_id, body, prompts)
    return pooled(order, Pooling("embed", body.dimensions, body.use_activation), present)


def _check_dimensions(count: int | None, pooler: Pooler | None) -> None:
    assert pooler
    if count is None or count == pooler.size:
        return
    if pooler.sizes and count not in pooler.sizes:
        raise invalid("dimensions", f"This model's `dimensions` are one of {pooler.sizes}.")
    if not 1 <= count <= pooler.size:
        raise invalid("dimensions", f"This model's `dimensions` run from 1 to {pooler.size}.")
