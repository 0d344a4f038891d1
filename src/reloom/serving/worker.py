"""The one thread that runs the model. Requests join and leave its batch between two steps."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from reloom.errors import UserError
from reloom.generation.job import TokenLogprob
from reloom.generation.settings import Sampling
from reloom.serving.limits import ApiError, Limits

if TYPE_CHECKING:
    from reloom.generation.engine import Engine
    from reloom.generation.job import Job
    from reloom.generation.prompts import EncodedPrompt

Task = tuple["EncodedPrompt", Sampling]


@dataclasses.dataclass(frozen=True)
class Ending:
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    prompt_was_cut: bool
    reused_tokens: int


@dataclasses.dataclass(frozen=True)
class Update:
    """More text for one choice. The choice's last update has an ending."""

    index: int
    text: str
    logprobs: Sequence[TokenLogprob] | None  # None if they were not asked for.
    ending: Ending | None = None


class Ticket:
    """One request. `deliver` is called on the model's thread; unless streamed, a choice comes as one update."""

    def __init__(
        self,
        tasks: Sequence[Task],
        is_streamed: bool,
        deliver: Callable[[Update | ApiError], object],
    ) -> None:
        self.waiting = collections.deque(enumerate(tasks))
        self.running: list[tuple[Job, int]] = []
        self.is_streamed, self.deliver = is_streamed, deliver
        self.is_withdrawn = False
        self._logprobs_sent = [0] * len(tasks)

    def report(self, index: int, job: "Job", text: str) -> None:
        if not (self.is_streamed or job.finish_reason):
            return
        logprobs = None if job.sampling.logprobs is None else job.logprobs[self._logprobs_sent[index] :]
        self._logprobs_sent[index] = len(job.logprobs)
        if job.finish_reason:
            ending = Ending(
                job.finish_reason, job.prompt_tokens, len(job.tokens), job.prompt_was_cut, job.reused_tokens
            )
            self.deliver(Update(index, text if self.is_streamed else job.text, logprobs, ending))
        elif text or logprobs:
            self.deliver(Update(index, text, logprobs))


class Worker:
    def __init__(self, engine: "Engine", limits: Limits) -> None:
        self._engine, self._limits = engine, limits
        self.open = engine.open
        self._tickets: list[Ticket] = []  # Oldest first. Guarded by `_changed`.
        self._changed = threading.Condition()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="model")
        self.is_ready = False
        self.failure: Exception | None = None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join()
        self._engine.close()

    def load(self) -> dict[str, int]:
        """How many choices are being decoded, and how many await a slot."""
        tickets = self._open_tickets()
        return {"running": sum(len(t.running) for t in tickets), "waiting": sum(len(t.waiting) for t in tickets)}

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            if self.failure:
                raise _model_failed()
            if sum(not other.is_withdrawn for other in self._tickets) >= self._limits.slots + self._limits.max_queue:
                raise ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")
            self._tickets.append(ticket)
            self._changed.notify()

    def withdraw(self, ticket: Ticket) -> None:
        """Every submitted ticket is withdrawn in the end, answered or not. Its slots are free from the next step."""
        with self._changed:
            ticket.is_withdrawn = True
            if not self.is_ready and ticket in self._tickets:  # Nothing else clears the queue during warm-up.
                self._tickets.remove(ticket)

    def _open_tickets(self) -> list[Ticket]:
        with self._changed:
            return list(self._tickets)

    def _run(self) -> None:
        try:
            self._engine.warm_up()
            with self._changed:
                self.is_ready = True
            while tickets := self._await_tickets():
                for ticket in tickets:
                    if ticket.is_withdrawn:
                        self._abandon(ticket)
                self._admit(tickets)
                if self._engine.active:
                    self._step(tickets)
        except Exception as error:  # The engine's caches may be lost, so no later answer could be trusted.
            with self._changed:
                self.failure = error
                for ticket in self._tickets:
                    ticket.deliver(_model_failed())

    def _await_tickets(self) -> list[Ticket]:
        """Empty once the worker is to stop."""
        with self._changed:
            self._tickets = [ticket for ticket in self._tickets if ticket.waiting or ticket.running]
            self._changed.wait_for(lambda: self._tickets or self._is_stopping)
            return [] if self._is_stopping else list(self._tickets)

    def _abandon(self, ticket: Ticket) -> None:
        for job, _ in ticket.running:
            self._engine.cancel(job)
        ticket.running.clear()
        ticket.waiting.clear()

    def _admit(self, tickets: Sequence[Ticket]) -> None:
        """A request holds at most half of the slots, so that one with a large `n` does not shut out the next."""
        share = max(1, self._limits.slots // 2)
        for ticket in tickets:
            while ticket.waiting and len(ticket.running) < share and self._engine.free_slots:
                index, (prompt, sampling) = ticket.waiting[0]
                try:
                    ticket.running.append((self._engine.submit(prompt, sampling), index))
                    ticket.waiting.popleft()
                except UserError as error:
                    self._abandon(ticket)
                    ticket.deliver(ApiError(400, str(error)))

    def _step(self, tickets: Sequence[Ticket]) -> None:
        new_texts = {id(job): text for job, text in self._engine.step()}
        for ticket in tickets:
            advanced, ticket.running = ticket.running, [pair for pair in ticket.running if not pair[0].finish_reason]
            for job, index in advanced:
                ticket.report(index, job, new_texts.get(id(job), ""))


def _model_failed() -> ApiError:
    return ApiError(500, "The model failed, and the server is stopping. Its log has the cause.")
