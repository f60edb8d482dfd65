"""What each route takes and gives. A body's parts are the structs that the route decodes."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from gateway.api.anthropic.messages import MessagesRequest
from gateway.api.anthropic.prompt import MessagesPrompt
from gateway.api.batches.batches import NewBatch
from gateway.api.batches.files import AllKeys, FileFields
from gateway.api.batches.listing import Paging
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.conversation import Conversation
from gateway.api.openai.request import SamplingRequest
from gateway.api.pooling.common import Inputs, PoolingRequest
from gateway.api.pooling.embeddings import EmbeddingRequest
from gateway.api.pooling.scores import Pairs, Ranking, ScoringRequest
from gateway.api.responses.request import ResponseRequest
from gateway.api.responses.routes import Retrieval
from gateway.api.rl.rollouts import Rollout
from gateway.api.rl.weights import Communicator, Tensor
from gateway.api.token_level import TokenRequest
from gateway.api.tokenizer import DetokenizeRequest, TokenizeChat, TokenizeText

JSON = "application/json"
FORM = "multipart/form-data"
BYTES = "application/octet-stream"

_MAY_STREAM = (JSON, "text/event-stream")

Parts = tuple[type[Struct], ...]


class Model(Struct):
    model: str | None = None


class Trace(Struct):
    trace_id: str | int


class Purpose(Struct):
    purpose: Literal["batch", "batch_output"] | None = None


@dataclass(frozen=True)
class Operation:
    summary: str
    body: Parts = ()
    other_body: Parts = ()  # which the route takes instead
    query: Parts = ()
    takes: str = JSON
    gives: tuple[str, ...] = (JSON,)


_SCORE = Operation("Score pairs of texts", (Model, Pairs, ScoringRequest))
_RERANK = Operation("Rank documents for a query", (Model, Ranking, ScoringRequest))

OPERATIONS = {
    "POST /v1/chat/completions": Operation(
        "Answer a chat", (Model, Conversation, ChatRequest), gives=_MAY_STREAM
    ),
    "POST /v1/completions": Operation(
        "Continue a text", (Model, CompletionRequest), gives=_MAY_STREAM
    ),
    "POST /v1/responses": Operation(
        "Create a response", (Model, ResponseRequest), gives=_MAY_STREAM
    ),
    "GET /v1/responses/{id}": Operation(
        "Get a stored response, or its events", query=(Retrieval,), gives=_MAY_STREAM
    ),
    "DELETE /v1/responses/{id}": Operation("Delete a stored response"),
    "POST /v1/responses/{id}/cancel": Operation("Stop a response"),
    "POST /v1/messages": Operation(
        "Answer in Anthropic's dialect", (Model, MessagesPrompt, MessagesRequest), gives=_MAY_STREAM
    ),
    "POST /v1/messages/count_tokens": Operation("Count a prompt's tokens", (Model, MessagesPrompt)),
    "POST /generate": Operation("Continue token ids", (Model, TokenRequest), gives=(JSON, BYTES)),
    "GET /abort": Operation("Stop the requests with a trace id", query=(Trace,)),
    "POST /abort": Operation("Stop the requests with a trace id", (Trace,)),
    "POST /v1/embeddings": Operation(
        "Embed texts", (Model, Inputs, EmbeddingRequest), (Model, Conversation, EmbeddingRequest)
    ),
    "POST /classify": Operation(
        "Classify texts", (Model, Inputs, PoolingRequest), (Model, Conversation, PoolingRequest)
    ),
    **dict.fromkeys(("POST /score", "POST /v1/score"), _SCORE),
    **dict.fromkeys(("POST /rerank", "POST /v1/rerank", "POST /v2/rerank"), _RERANK),
    "POST /tokenize": Operation("Tokenize a text or a chat", (TokenizeText,), (TokenizeChat,)),
    "POST /detokenize": Operation("Turn token ids into text", (DetokenizeRequest,)),
    "GET /tokenizer_info": Operation("Describe the tokenizer", query=(Model,)),
    "GET /v1/models": Operation("List the models"),
    "GET /v1/models/{name}": Operation("Get a model"),
    "POST /v1/files": Operation("Upload a batch's input", (FileFields,), takes=FORM),
    "GET /v1/files": Operation("List the files", query=(Paging, Purpose, AllKeys)),
    "GET /v1/files/{id}": Operation("Describe a file"),
    "DELETE /v1/files/{id}": Operation("Delete a file"),
    "GET /v1/files/{id}/content": Operation("Download a file", gives=(BYTES,)),
    "POST /v1/batches": Operation("Start a batch", (NewBatch,)),
    "GET /v1/batches": Operation("List the batches", query=(Paging,)),
    "GET /v1/batches/{id}": Operation("Get a batch"),
    "POST /v1/batches/{id}/cancel": Operation("Cancel a batch"),
    "GET /health/": Operation("Tell a trainer that the server is up"),
    "GET /get_world_size/": Operation("Count the ranks that take weights"),
    "POST /generate/": Operation("Generate rollouts", (Rollout, SamplingRequest)),
    "POST /init_communicator/": Operation("Join a trainer's group", (Communicator,)),
    "POST /update_named_param/": Operation("Receive one tensor", (Tensor,)),
    "POST /reset_prefix_cache/": Operation("End a weight update"),
    "POST /close_communicator/": Operation("Leave a trainer's group"),
    "POST /admin/restart": Operation("Replace the workers", query=(Model,)),
    "GET /status": Operation("Show queues, replicas, batches and keys"),
    "GET /metrics": Operation("Give Prometheus's metrics", gives=("text/plain",)),
    "GET /live": Operation("Tell that the front is up"),
    "GET /health": Operation("Tell whether an engine can serve", query=(Model,)),
    "GET /version": Operation("Give the version"),
    "GET /openapi.json": Operation("Give this document"),
    "GET /": Operation("Give the page", gives=("text/html",)),
}
