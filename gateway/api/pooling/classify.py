"""POST /classify."""

from typing import Any

from gateway.api.body import convert
from gateway.api.caller import Caller
from gateway.api.order import Order
from gateway.api.pooling.common import PoolingRequest, pooled, take_inputs
from gateway.api.pooling.packing import numbers
from gateway.api.reply import Reply
from shared.sampling import Pooling


async def classify(caller: Caller, fields: dict[str, Any]) -> Reply:
    service, model = caller.resolve_for("classify", fields.pop("model", None))
    prompts = await take_inputs(fields, service, model)
    body = convert(fields, PoolingRequest)
    pooler = service.dispatcher.require_engine().pooler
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

    request_id = f"classify-{body.request_id or caller.request_id}"
    order = Order(caller, service, model, request_id, body, prompts)
    return pooled(order, Pooling("classify", use_activation=body.use_activation), present)
