"""The routes that generate. Each takes an `Idempotency-Key`, and can be a row of a batch."""

from gateway.api.openai import chat, completions
from gateway.api.reply import Endpoint

GENERATING_ROUTES: dict[str, Endpoint] = {
    "/v1/chat/completions": chat.create_chat_completion,
    "/v1/completions": completions.create_completion,
}
