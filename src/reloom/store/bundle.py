"""The bundle: one trained model in durable, pickle-free files, each with a checksum."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from reloom import __version__
from reloom.data.tokenizer import TOKENIZER_FILES, Tokenizer, tokenizer_from_files
from reloom.errors import UserError
from reloom.store import files
from reloom.store.staging import staged

FORMAT = "reloom-bundle"
FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.gin"
_CONTENT_FILES = {WEIGHTS_FILE, CONFIG_FILE, *TOKENIZER_FILES}
_DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "BOOL": np.bool_,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)},
}


@dataclasses.dataclass(frozen=True)
class StoredWeights:
    weights: dict[str, np.ndarray]
    tokenizer: Tokenizer
    kind: str
    config_text: str
    step: int


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """True of a damaged bundle too, so that reading it can say which file is at fault."""
    folder = files.locate(path)
    if FORMAT.encode() in (files.read_if_present(folder / MANIFEST_FILE) or b""):
        return True
    names = files.names_in(folder)
    return WEIGHTS_FILE in names and CONFIG_FILE in names and "run.json" not in names


def write_bundle(
    out: str | os.PathLike[str],
    weights: Mapping[str, Any],
    config_text: str,
    tokenizer: Tokenizer,
    kind: str,
    step: int,
) -> None:
    """`out` must be new, empty or an earlier bundle. On a disk it changes only once the new bundle is whole."""
    folder = files.locate(out)
    _require_replaceable(folder)
    arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
    contents = {WEIGHTS_FILE: safetensors.numpy.save(arrays), CONFIG_FILE: config_text.encode(), **tokenizer.files()}
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "reloom_version": __version__,
        "kind": kind,
        "step": int(step),
        "files": {name: {"bytes": len(content), "sha256": files.sha256(content)} for name, content in contents.items()},
    }
    contents[MANIFEST_FILE] = files.to_json(manifest)
    if files.is_remote(folder):  # No rename there: the manifest goes last, and a mixture fails its checksums.
        _write_files(folder, contents)
        return
    with staged(Path(folder).resolve()) as draft:
        _write_files(files.locate(draft), contents)


def read_bundle(path: str | os.PathLike[str]) -> StoredWeights:
    folder = files.locate(path)
    manifest = files.read_versioned(folder / MANIFEST_FILE, FORMAT, FORMAT_VERSION)
    contents = {}
    for name, checksum in _listed_checksums(folder, manifest).items():
        content = files.read_if_present(folder / name)
        if content is None:
            raise _damaged(folder, name, "is missing")
        if files.sha256(content) != checksum:
            raise _damaged(folder, name, f"does not match its checksum in {MANIFEST_FILE}")
        contents[name] = content
    try:
        weights = {
            name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in safetensors.deserialize(contents.pop(WEIGHTS_FILE))
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise _damaged(folder, WEIGHTS_FILE, f"cannot be read ({error})") from None
    try:
        config_text = contents.pop(CONFIG_FILE).decode()
    except UnicodeDecodeError:
        raise _damaged(folder, CONFIG_FILE, "is not UTF-8 text") from None
    return StoredWeights(weights, tokenizer_from_files(contents), manifest["kind"], config_text, manifest["step"])


def _listed_checksums(folder: epath.Path, manifest: dict[str, Any]) -> dict[str, str]:
    try:
        checksums = {name: entry["sha256"] for name, entry in manifest["files"].items()}
        # Only known names, so that a manifest cannot point outside its folder.
        is_sound = {WEIGHTS_FILE, CONFIG_FILE} < checksums.keys() <= _CONTENT_FILES
        if is_sound and manifest["kind"] in ("pairs", "text") and isinstance(manifest["step"], int):
            return checksums
    except (KeyError, TypeError, AttributeError):
        pass
    raise _damaged(folder, MANIFEST_FILE, "does not describe a bundle's files, kind and step")


def _require_replaceable(folder: epath.Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new folder for the bundle.")
    names = set(files.names_in(folder))
    if names and not (is_bundle(folder) and names <= {MANIFEST_FILE, *_CONTENT_FILES}):
        raise UserError(f"{folder} holds files that are not a bundle's. Name a new or empty folder.")


def _write_files(folder: epath.Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        files.write_atomically(folder / name, content)


def _damaged(folder: epath.Path, name: str, problem: str) -> UserError:
    return UserError(f"the bundle {folder} is damaged: {name} {problem}. Copy or export it again.")
