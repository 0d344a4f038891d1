"""One checkpoint's folder: Orbax's arrays, and a manifest with their shapes, types and checksums.

This uses Orbax's handler without its manager. The manager's barriers would leave the other hosts waiting when
one fails.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from reloom.atomic import flush
from reloom.errors import RunError
from reloom.store import files, stored_arrays
from reloom.store.orbax_noise import silence_abandoned_tasks

MANIFEST_FILE = "checkpoint.json"
WEIGHTS_PREFIX = "weights."
_ARRAYS = "arrays"
_ORBAX_INDEX = "_METADATA"
# How TensorStore begins a message about the machine or the network. A sound checkpoint must not be set aside for it.
_NOT_DAMAGE = (
    "ABORTED",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
)


class DamagedError(Exception):
    """Says what is wrong with a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    score: float | None
    progress: dict[str, Any]
    arrays: dict[str, dict[str, Any]]  # By name: shape, dtype and checksum.

    def write(self, folder: epath.Path) -> None:
        content = json.loads(json.dumps(dataclasses.asdict(self)))  # As it will be read back.
        sealed = {**content, "sha256": files.sha256(files.to_json(content))}
        files.write_atomically(folder / MANIFEST_FILE, files.to_json(sealed))

    @classmethod
    def read(cls, folder: epath.Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST_FILE).read_bytes())
            if content.pop("sha256") != files.sha256(files.to_json(content)):
                raise ValueError
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedError(f"{MANIFEST_FILE} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError(f"{MANIFEST_FILE} does not match its checksum") from None
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(tuple(entry["shape"]), np.dtype(entry["dtype"]))
            for name, entry in self.arrays.items()
        }

    def require_checksums(self, checksums: Mapping[str, str]) -> None:
        for name, checksum in checksums.items():
            if checksum != self.arrays[name]["checksum"]:
                raise DamagedError(f"{name} does not match its checksum")


def make_folder(folder: epath.Path) -> None:
    (folder / _ARRAYS).mkdir(parents=True, exist_ok=True)


def write_shards(folder: epath.Path, arrays: Mapping[str, Any]) -> None:
    """Every host calls this for its own shards."""
    import orbax.checkpoint as ocp

    _handler().save(folder / _ARRAYS, args=ocp.args.PyTreeSave({n: array for n, array in arrays.items() if array.size}))


def merge_shards(folder: epath.Path) -> None:
    """The chief calls this once all hosts have written."""
    _handler().finalize(folder / _ARRAYS)
    if not files.is_remote(folder):  # TensorStore flushes the arrays, but nothing flushes Orbax's list of them.
        flush(folder / _ARRAYS / _ORBAX_INDEX)


def read_arrays(folder: epath.Path, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """Reads each array straight onto its target's sharding, or into NumPy where it has none. Checks no checksum."""
    try:
        json.loads((folder / _ARRAYS / _ORBAX_INDEX).read_bytes())  # Unused here, but Orbax cannot read without it.
        return stored_arrays.read(folder / _ARRAYS, targets)
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        if (cause := first_cause(error)).startswith(_NOT_DAMAGE):
            raise RunError(f"could not read {folder}: {cause}. Mend that and run the same command again.") from None
        raise DamagedError(f"its arrays cannot be read: {cause}") from error


def first_cause(error: BaseException) -> str:
    """The innermost message, without the source locations and specifications that TensorStore appends."""
    while error.__cause__:
        error = error.__cause__
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0].split("\n")[0]


def _handler() -> Any:
    import orbax.checkpoint as ocp

    silence_abandoned_tasks()
    return ocp.PyTreeCheckpointHandler(use_compression=False)  # Weights hardly compress.
