"""Every message between the front and a worker. They travel as msgpack.

Structs are array-like, so a new field goes last and has a default. Request records store
`PreparedRequest` and `Output`, so no other change may be made to those two or to their parts.
"""

from msgspec import Struct

from shared.capabilities import Capabilities
from shared.errors import Failure
from shared.outputs import Output
from shared.priority import Priority
from shared.prompts import Audio, Image, Prompt, ToolUse
from shared.sampling import Sampling
from shared.weight_sync import Sync, Synced

PROTOCOL_VERSION = 2


class Parsing(Struct, array_like=True, frozen=True):
    """What it takes to split a chat's answer into reasoning, content and tool calls."""

    tools: ToolUse | None
    template_kwargs: str
    has_native_calls: bool = False  # forced ones are in the model's format, and not bare JSON
    is_past_reasoning: bool = False  # it continues a message whose content has begun


class Media(Struct, array_like=True, frozen=True):
    images: list[Image]
    marked_ids: list[int]  # the prompt, before each marker grew to the size of what it marks
    audio: Audio | None = None


class PreparedRequest(Struct, array_like=True, frozen=True, omit_defaults=True):
    """A prepared job: all that any worker needs to run it, or to take it over."""

    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int
    parsing: Parsing | None = None
    echo: str = ""  # the prompt as text, if the job asks for it
    media: Media | None = None
    pair_start: int | None = None  # where a pair's second token type begins, if the model has types
    unpooled_tokens: int = 0  # at the start, which do not count toward an embedding

    @property
    def callable_tools(self) -> ToolUse | None:
        tools = self.parsing.tools if self.parsing else None
        return tools if tools and tools.mode != "none" else None

    @property
    def optional_tools(self) -> ToolUse | None:
        """The tools, if it is the model that decides whether to call one."""
        tools = self.callable_tools
        return None if tools and tools.is_forced else tools

    @property
    def parsed_tools(self) -> ToolUse | None:
        """The tools, if it is the engine's parser that finds their calls."""
        is_native = self.parsing and self.parsing.has_native_calls
        return self.callable_tools if is_native else self.optional_tools


# From the front to a worker.


class Prepare(Struct, array_like=True, tag=True):
    """Render and check a prompt. With an `attempt`, also start it."""

    job: int
    prompt: Prompt
    sampling: Sampling
    attempt: int | None
    priority: Priority = Priority.INTERACTIVE
    request_id: str = ""  # for the log


class Run(Struct, array_like=True, tag=True):
    """Start a prepared job, or continue it after the tokens that its client already has."""

    job: int
    attempt: int
    prepared: PreparedRequest
    delivered_ids: list[int] = []
    priority: Priority = Priority.INTERACTIVE
    request_id: str = ""


class Abort(Struct, array_like=True, tag=True):
    job: int


class Tokenize(Struct, array_like=True, tag=True):
    prompt: Prompt
    with_names: bool


class Detokenize(Struct, array_like=True, tag=True):
    ids: list[int]


TokenizerQuery = Tokenize | Detokenize


class Ask(Struct, array_like=True, tag=True):
    job: int
    query: TokenizerQuery
    request_id: str = ""


class Attach(Struct, array_like=True, tag=True):
    """The first command of a session. `Hello` answers it."""

    log_level: str


class TryAdapter(Struct, array_like=True, tag=True):
    """Load the adapter that is now there. `AdapterTried` answers it."""

    id: int
    source: str


class ForgetAdapter(Struct, array_like=True, tag=True):
    digest: str


Command = Prepare | Run | Abort | Ask | Sync | Attach | TryAdapter | ForgetAdapter


class Commands(Struct, array_like=True, tag=True):
    session: int
    commands: list[Command]


# From a worker to the front.


class Hello(Struct, array_like=True, tag=True):
    session: int
    capabilities: Capabilities
    weights: str = ""  # the id of the last update that it has loaded


class TokenizerResult(Struct, array_like=True):
    ids: list[int] = []
    names: list[str] | None = None
    text: str = ""


class PrepareResult(Struct, array_like=True):
    """The reply to a `Prepare` or an `Ask`."""

    job: int
    prepared: PreparedRequest | None = None
    refusal: Failure | None = None
    answer: TokenizerResult | None = None


class PrepareResults(Struct, array_like=True, tag=True):
    session: int
    results: list[PrepareResult]


class Drafts(Struct, array_like=True):
    """What speculative decoding has done since the worker started."""

    count: int
    tokens: int
    accepted_by_position: list[int]


class Load(Struct, array_like=True, frozen=True):
    running: int  # jobs that have a slot
    kv_usage: float  # from 0 to 1
    prefills_bulk: bool = False  # a bulk prefill advanced, which no output shows
    drafts: Drafts | None = None


class Step(Struct, array_like=True, tag=True):
    """One engine step, for all of the session's jobs."""

    session: int
    outputs: list[Output]
    load: Load
    aborts: int = 0  # how many the loop has handled since the last step


class AdapterTried(Struct, array_like=True, tag=True):
    session: int
    id: int
    digest: str = ""
    folder: str = ""  # where the worker found the files
    refusal: Failure | None = None


Report = Hello | PrepareResults | Step | Synced | AdapterTried
