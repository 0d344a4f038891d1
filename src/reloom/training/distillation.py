"""The teacher of a run that distils: any model that Reloom loads, if it has the student's tokens."""

import dataclasses
import zlib
from typing import Any

import numpy as np

from reloom.data.templates import Template
from reloom.data.tokenizer import Tokenizer
from reloom.errors import UserError
from reloom.formats.importing import read_source
from reloom.layers.specs import Specs
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.store.loading import build_stored_model, is_run
from reloom.training.finetuning import template_to_train


@dataclasses.dataclass(frozen=True)
class Teacher:
    name: str
    model: LanguageModel
    weights: dict[str, Any]
    template: Template

    @classmethod
    def read(cls, name: str, trust_code: bool) -> "Teacher":
        stored = read_source(name)
        model, weights = build_stored_model(stored, trust_code, is_run(name)), stored.weights
        if isinstance(model, AdaptedModel):
            model, weights = model.base, model.merged(weights)
        return cls(name, model, weights, template_to_train(stored))

    def specs(self) -> Specs:
        """Its matrices keep the type that they were stored in."""
        return {
            name: dataclasses.replace(
                spec, trainable=False, dtype=str(self.weights[name].dtype) if len(spec.shape) > 1 else spec.dtype
            )
            for name, spec in self.model.specs().items()
        }

    def described(self) -> str:
        """So that a run does not go on with another teacher of the same name."""
        checksum = 0
        for name in sorted(self.weights):
            checksum = zlib.crc32(np.asarray(self.weights[name]).tobytes(), checksum)
        return f"{self.model.name} of {self.model.n_parameters():,} parameters ({checksum:08x})"

    def for_length(self, length: int) -> LanguageModel:
        if length > self.model.max_len and self.model.why_not_longer():
            raise UserError(
                f"the teacher reads {self.model.max_len} tokens at most, and sequences have {length}. "
                f"Give -max_length {self.model.max_len}."
            )
        return self.model.with_max_len(max(length, self.model.max_len))

    def require_tokens_of(self, student: Tokenizer) -> None:
        """Each id must mean the same to both. Either may have further ids that spell nothing, as padding does."""
        own = self.template.tokenizer
        for token in range(max(own.vocab_size, student.vocab_size)):
            one, other = (x.token_bytes(token) if token < x.vocab_size else b"" for x in (own, student))
            if one != other:
                raise UserError(
                    f"the teacher {self.name} has another tokenizer than the student: id {token} is "
                    f"{one.decode(errors='replace')!r} to it, and {other.decode(errors='replace')!r} to the student. "
                    "Choose a teacher of the student's family, or leave out -init_from and -tokenizer to train a new "
                    "model with the teacher's tokenizer."
                )
