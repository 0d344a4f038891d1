"""`reloom.load`, and the model that it gives. Evaluation and export code is imported only when it is called."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from reloom.api.flags import EVALUATION, checked, plain, python_errors
from reloom.api.records import as_sources
from reloom.checks import require_whole
from reloom.errors import UserError
from reloom.generation.generator import Generator, Messages, checked_prompt, load_for_generation, with_history
from reloom.store import files
from reloom.store.loading import LoadedModel, with_max_length

if TYPE_CHECKING:
    from reloom.evaluation.loss import TextScore
    from reloom.evaluation.predictions import Prediction


class Model(Generator):
    """A trained model. Calls share nothing but weights and compiled code, so they may run on several threads."""

    def __init__(
        self,
        loaded: LoadedModel,
        path: str | os.PathLike[str],
        max_length: int | None = None,
        trust_code: bool = False,
        history: int | None = None,
    ) -> None:
        super().__init__(with_history(with_max_length(loaded, max_length), history))
        self.path = str(files.locate(path))
        self._as_stored, self._max_length, self._trust_code = loaded, max_length, trust_code

    def __repr__(self) -> str:
        return f"<reloom.Model {self.loaded.model.name}, step {self.loaded.step} of {self.path}>"

    def score(self, prompt: str | Messages, response: str | None = None) -> "TextScore":
        """How well the model predicts `response` after `prompt` or, given one text alone, that text."""
        from reloom.evaluation.loss import score_text

        return score_text(self.loaded, prompt, response)

    def predict(self, prompts: Iterable[str | Messages], **settings: Any) -> "list[Prediction]":
        """Greedy answers, each with its confidence. It takes `choices`, `json_schema`, `regex` and `max_tokens`."""
        from reloom.evaluation.predictions import predict

        if isinstance(prompts, str):
            raise UserError("predict takes a list of prompts. Put a single one in brackets.")
        with python_errors():
            return predict(self.loaded, list(map(checked_prompt, prompts)), **settings)

    def evaluate(self, val: Any = None, **flags: Any) -> dict[str, Any]:
        """What `reloom evaluate -json` prints. `val` is paths or records; without it, the run's validation data."""
        from reloom.evaluation.scoring import Request, score_model

        with python_errors(), as_sources("val", val) as (sources, _):
            reward = {"reward": flags.pop("reward")} if callable(flags.get("reward")) else {}
            given = (
                checked({"val": sources, **flags}, EVALUATION, "evaluate") | reward | {"trust_code": self._trust_code}
            )
            return score_model(self._as_stored, Request.of(self.path, {"max_length": self._max_length, **given}))

    def export(
        self, out: str | os.PathLike[str], format: str = "bundle", quantize: str | None = None
    ) -> dict[str, Any]:
        """What `reloom export -json` prints."""
        from reloom.formats.exporting import export_loaded, load_for_export

        with python_errors():
            loaded = self._as_stored
            if loaded.precision != "float32" or loaded.divergence is not None:  # Its own weights are rounded.
                loaded = load_for_export(self.path, loaded.step, self._trust_code, format)
            return export_loaded(loaded, plain("out", out, str), format, quantize, self._max_length)


def load(
    path: str | os.PathLike[str],
    checkpoint: str | int = "best",
    trust_code: bool = False,
    devices: int = 1,
    max_length: int | None = None,
    precision: str = "auto",
    quantize: str | None = None,
    history: int | None = None,
) -> Model:
    """Reads a run folder or a bundle. `checkpoint` is 'best', 'latest' or a step, and `max_length` another window."""
    with python_errors():
        length = None if max_length is None else plain("max_length", max_length, int)
        turns = None if history is None else plain("history", history, int)
        require_whole("history", turns or 0)
        loaded = load_for_generation(
            plain("path", path, str), checkpoint, trust_code, devices, None, precision, quantize
        )
        return Model(loaded, path, length, trust_code, turns)
