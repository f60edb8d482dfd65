"""In XML formats each argument is text, which vLLM converts only by a `type` in its own schema."""

from typing import Any

from engine_worker.processing.grammars.schemas import Schema


def with_stated_types(parameters: Schema) -> Schema:
    """Pydantic writes a nested model as a bare `$ref`, whose value would stay a string."""
    if not isinstance(properties := parameters.get("properties"), dict):
        return parameters

    def stated(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if isinstance(node.get("anyOf"), list):
            return node | {"anyOf": list(map(stated, node["anyOf"]))}
        home, _, name = str(node.get("$ref")).removeprefix("#/").partition("/")
        target = parameters[home].get(name) if isinstance(parameters.get(home), dict) else None
        has_type = isinstance(target, dict) and "type" in target
        return {"type": target["type"], **node} if target and has_type else node

    return parameters | {"properties": {name: stated(node) for name, node in properties.items()}}


def are_all_typed(parameters: Schema) -> bool:
    nodes = with_stated_types(parameters).get("properties", {}).values()
    return parameters.get("additionalProperties") is False and all(map(_is_typed, nodes))


def _is_typed(node: Any) -> bool:
    if not isinstance(node, dict):
        return False
    return (
        all(map(_is_typed, node["anyOf"])) if "anyOf" in node else bool({"type", "enum"} & {*node})
    )
