"""The routes that run the model. Each takes an `Idempotency-Key`, and can be a row of a batch."""

from gateway.api import token_level
from gateway.api.anthropic import messages
from gateway.api.openai import chat, completions
from gateway.api.pooling import classify, embeddings, scores
from gateway.api.reply import Endpoint
from gateway.api.responses import routes as responses

GENERATING_ROUTES: dict[str, Endpoint] = {
    "/v1/chat/completions": chat.create_chat_completion,
    "/v1/completions": completions.create_completion,
    "/v1/responses": responses.create_response,
    "/v1/messages": messages.create_message,
    "/generate": token_level.generate,
    "/v1/embeddings": embeddings.create_embeddings,
    "/classify": classify.classify,
    **dict.fromkeys(("/score", "/v1/score"), scores.score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), scores.rerank),
}
