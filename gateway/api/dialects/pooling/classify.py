"""POST /classify."""

from typing import Any

from gateway.api.core.body import convert
from gateway.api.core.builder import GenerationBuilder
from gateway.api.core.chat.conversation import Conversation
from gateway.api.core.context import RequestContext
from gateway.api.core.reply import Reply
from gateway.api.core.route import Access, inference_route
from gateway.api.dialects.pooling.common import Inputs, PoolingRequest, pooled, take_inputs
from gateway.api.dialects.pooling.packing import numbers
from shared.sampling import Pooling


@inference_route(
    "/classify",
    Access.KEY,
    body=(Inputs, PoolingRequest),
    other_body=(Conversation, PoolingRequest),
    task="classify",
)
async def classify(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Classify texts."""
    served, model = context.take_model(fields)
    prompts = await take_inputs(fields, served, model)
    body = convert(fields, PoolingRequest)
    pooler = served.dispatcher.require_engine().pooler
    assert pooler

    def present(vectors: list[bytes]) -> dict[str, Any]:
        data = [
            {
                "index": index,
                "label": pooler.labels[probs.index(max(probs))],
                "probs": probs,
                "num_classes": len(probs),
            }
            for index, probs in enumerate(map(numbers, vectors))
        ]
        return {"object": "list", "data": data}

    request_id = f"classify-{body.request_id or context.request_id}"
    builder = GenerationBuilder(context, served, model, request_id, body, prompts)
    return pooled(builder, Pooling("classify", use_activation=body.use_activation), present)
