"""How other code follows a training run, and stops it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

Metrics = Mapping[str, Any]


@dataclasses.dataclass
class Status:
    """Where a run stands, as callbacks see it."""

    dir: str
    config: str  # Every binding in force, as gin text.
    step: int
    total_steps: int
    is_chief: bool  # Callbacks run on every host, and only one should write.
    stop_code: int = 0  # 1 more than the signal, since hosts agree on a stop by taking the largest code.

    def stop(self, signal: int = 0) -> None:
        """Asks all hosts to save and stop. Any thread may call it."""
        self.stop_code = max(self.stop_code, signal + 1)


class Callback:
    """Override any of these. If one raises, the run saves and stops, and then the exception is raised again."""

    def on_start(self, status: Status) -> None:
        """Before the first step that this call takes."""

    def on_step(self, status: Status, metrics: Metrics) -> None:
        """After each step, usually once the next has begun: waiting for it would leave an accelerator idle."""

    def on_evaluation(self, status: Status, metrics: Metrics) -> None:
        """With the validation scores, before the report that holds them."""

    def on_report(self, status: Status, metrics: Metrics) -> None:
        """With each line of metrics.jsonl."""

    def on_save(self, status: Status) -> None:
        """When the checkpoint of `status.step` has been started."""

    def on_end(self, status: Status) -> None:
        """However the run ends, once its checkpoints are written."""


class Callbacks:
    """Calls each callback in turn. A failure becomes a request to stop, so that all hosts save first."""

    def __init__(self, callbacks: Sequence[Callback], status: Status) -> None:
        self._callbacks, self._status = callbacks, status
        self.failure: BaseException | None = None

    def call(self, event: str, *metrics: Metrics) -> None:
        for callback in self._callbacks:
            try:
                getattr(callback, event)(self._status, *map(dict, metrics))
            except (Exception, SystemExit) as error:
                self.failure = self.failure or error
                self._status.stop()
