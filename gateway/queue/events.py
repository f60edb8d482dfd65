"""What a request hears about its jobs. `index` is the job's place in the request."""

from msgspec import Struct

from shared.errors import Failure
from shared.wire import Finish


class Accepted(Struct, gc=False):
    index: int
    prompt_tokens: int


class Delta(Struct, gc=False):
    index: int
    text: str


class Finished(Struct, gc=False):
    index: int
    finish: Finish
    completion_tokens: int


class Failed(Struct, gc=False):
    failure: Failure


Event = Accepted | Delta | Finished | Failed
