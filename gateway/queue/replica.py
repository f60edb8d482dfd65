"""The queue's view of one ready worker."""

from collections.abc import Callable

from gateway.queue.job import Job
from shared.errors import ErrorCode, Failure, RequestError
from shared.wire import Answer, Command, Hello, Load, Question

# Jobs sent per slot. The surplus waits in the engine, which refills a slot with no round trip.
WINDOW_PER_SLOT = 2
MAX_OPEN_QUESTIONS = 4096


class Replica:
    def __init__(self, hello: Hello, send: Callable[[Command], None]) -> None:
        self.send = send
        self._worker = hello.worker
        self.weights_epoch = hello.weights_epoch
        self.load = Load(hello.capabilities.max_num_seqs, 0.0)
        self.running: dict[int, Job] = {}
        self.questions: dict[int, Callable[[Answer], None]] = {}
        self.window = WINDOW_PER_SLOT * hello.capabilities.max_num_seqs

    @property
    def room(self) -> int:
        return self.window - len(self.running)

    def take(self, job: Job) -> None:
        job.attempt += 1
        job.weights_epoch = self.weights_epoch
        self.running[job.id] = job

    def ask(self, question: Question, on_answer: Callable[[Answer], None]) -> None:
        if len(self.questions) >= MAX_OPEN_QUESTIONS:
            message = f"{MAX_OPEN_QUESTIONS} requests already wait for the tokenizer."
            raise RequestError(ErrorCode.QUEUE_FULL, message)
        self.questions[question.question] = on_answer
        self.send(question)

    def fail_questions(self, failure: Failure) -> None:
        while self.questions:
            question, on_answer = self.questions.popitem()
            on_answer(Answer(self._worker, question, refusal=failure))
