"""What a run notes about itself, to tell on a resume whether it is still the same run."""

import dataclasses
from typing import Any

from reloom.store.stored import Origin


@dataclasses.dataclass(frozen=True)
class RunRecord:
    identity: dict[str, str]  # What must stay the same for the run to resume.
    kind: str
    model: str
    parameters: int
    tokenizer_fingerprint: str
    origin: Origin | None = None
    holds_out_groups: bool = True  # A run that began in format version 1 holds out single examples.
    reads_splits: bool = True  # This and the next are as in `Pins`.
    commits: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunRecord":
        known: dict[str, Any] = {field.name: stored.get(field.name) for field in dataclasses.fields(cls)}
        known.update(
            origin=known["origin"] and Origin(**known["origin"]), holds_out_groups=bool(known["holds_out_groups"])
        )
        known.update(reads_splits=bool(known["reads_splits"]), commits=known["commits"] or {})
        return cls(**known)


def is_free(key: str) -> bool:
    """These are read with the model, but change neither its weights' meaning nor what it computes when used."""
    return key.startswith("recompute.") or key.endswith(("dropout", ".chunk_tokens"))
