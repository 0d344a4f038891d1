"""What a checkpoint says about itself: its step, its score, and each array's shape, type and checksum."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath

from reloom.store import files

if TYPE_CHECKING:
    import jax

MANIFEST_ITEM = "manifest"
MANIFEST_FILE = "checkpoint.json"
WEIGHTS_PREFIX = "weights."
BEST_LOSS = "best_loss"  # In `progress`: the lowest score that any checkpoint has had so far.


class DamagedError(Exception):
    """Says what is wrong with a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    score: float | None
    progress: dict[str, Any]
    arrays: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # By name: shape, dtype, checksum.
    frozen: str | None = None  # The `digest` of the frozen weights that go with these arrays.

    def encode(self) -> bytes:
        content = json.loads(json.dumps(dataclasses.asdict(self)))  # As it will be read back.
        return files.to_json({**content, "sha256": files.sha256(files.to_json(content))})

    @classmethod
    def read(cls, checkpoint: epath.Path) -> "Manifest":
        for path in (checkpoint / MANIFEST_ITEM / MANIFEST_FILE, checkpoint / MANIFEST_FILE):  # Versions 2 and 1.
            if (text := files.read_if_present(path)) is not None:
                break
        else:
            raise DamagedError(f"{MANIFEST_FILE} is missing")
        try:
            content = json.loads(text)
            if content.pop("sha256") != files.sha256(files.to_json(content)):
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError(f"{MANIFEST_FILE} does not match its checksum") from None
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content})

    @property
    def digest(self) -> str:
        return files.sha256(files.to_json(self.arrays))

    def shapes(self) -> dict[str, "jax.ShapeDtypeStruct"]:
        import jax  # Listing checkpoints does without it.

        return {
            name: jax.ShapeDtypeStruct(tuple(entry["shape"]), np.dtype(entry["dtype"]))
            for name, entry in self.arrays.items()
        }

    def require_checksums(self, checksums: Mapping[str, str]) -> None:
        for name, checksum in checksums.items():
            if checksum != self.arrays[name]["checksum"]:
                raise DamagedError(f"{name} does not match its checksum")
