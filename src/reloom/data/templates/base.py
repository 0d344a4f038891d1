"""What every template offers."""

import abc
import dataclasses
from typing import Any, ClassVar

from reloom.data.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Template(abc.ABC):
    """Every field but the tokenizer is plain JSON."""

    FORMAT: ClassVar[str]

    tokenizer: Tokenizer
    kind: str = "pairs"  # With 'pairs' a bare prompt is answered, and with 'text' it is continued.
    system: str | None = None  # The system turn of conversations that have none.

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return {"format": self.FORMAT, **fields}

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Any of these ends what a model writes."""
        return (self.tokenizer.special.end,)
