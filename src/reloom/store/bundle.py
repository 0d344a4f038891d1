"""The bundle: one trained model in durable, pickle-free files, each with a checksum."""

import dataclasses
import functools
import hashlib
import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from etils import epath

from reloom import __version__
from reloom.atomic import staged
from reloom.config.statements import parse_saved
from reloom.data.templates import template_from_json
from reloom.data.tokenizer import TOKENIZER_FILES, tokenizer_from_files
from reloom.deferred import MOST_READ_AT_ONCE, Deferred
from reloom.errors import UserError
from reloom.store import files, migrate, ownership
from reloom.store.stored import (
    CONFIG_FILE,
    MODEL_FILE,
    TEMPLATE_FILE,
    Origin,
    StoredWeights,
    model_config_from,
    require_room_for_weights,
)

_DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(np.bool_),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{sign}{bits}": np.dtype(f"<{sign.lower()}{bits // 8}") for sign in "IU" for bits in (8, 16, 32, 64)},
}
FORMAT = "reloom-bundle"
FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "model.safetensors"


# A safetensors file as a stream, one tensor at a time, hashed as it passes.
# The `safetensors` library writes only from memory, and needs a local path to read without a second copy.

_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_ALIGNMENT = 64  # A CPU device uses memory aligned like this as it is, instead of copying it.


def write_tensors(file: IO[bytes], tensors: Mapping[str, Any]) -> tuple[int, str]:
    """Returns the size and the SHA-256 of what it wrote. A tensor needs only `shape`, `dtype` and `np.asarray`."""
    header: dict[str, dict[str, Any]] = {}
    end = 0
    for name in sorted(tensors, key=lambda name: (-np.dtype(tensors[name].dtype).itemsize, name)):  # So all align.
        shape, dtype = [int(size) for size in tensors[name].shape], np.dtype(tensors[name].dtype)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(head)
    file.write(head)
    for name, entry in header.items():
        values = np.asarray(tensors[name], _DTYPES[entry["dtype"]], order="C")
        content = values.reshape(entry["shape"]).reshape(-1).view(np.uint8).data
        digest.update(content)
        file.write(content)
    return len(head) + end, digest.hexdigest()


def read_tensors(file: IO[bytes], size: int) -> tuple[dict[str, np.ndarray], str]:
    """The tensors in a file of `size` bytes, and its SHA-256. Raises `ValueError` if it is no such file."""
    length = file.read(8)
    if (remaining := size - 8 - int.from_bytes(length, "little")) < 0:
        raise ValueError("its header is longer than the file")
    text = file.read(size - 8 - remaining)
    digest, tensors = hashlib.sha256(length + text), {}
    for name, shape, dtype in _layout(text, remaining):
        count = math.prod(shape) * dtype.itemsize
        memory = np.empty(count + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :][:count]
        file.readinto(memory.data)  # type: ignore[attr-defined]
        digest.update(memory.data)
        tensors[name] = memory.view(dtype).reshape(shape)
    return tensors, digest.hexdigest()


def defer_tensors(file: IO[bytes], size: int) -> tuple[dict[str, Any], str]:
    """The same for a local file, keeping none of them. They stay readable even if another file takes its name."""
    mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)

    def read(start: int, shape: list[int], dtype: np.dtype) -> np.ndarray:
        values = np.frombuffer(mapped, dtype, math.prod(shape), start).reshape(shape).copy()
        mapped.madvise(mmap.MADV_DONTNEED)  # Or the pages would pile up in the process's memory.
        return values

    if (start := 8 + int.from_bytes(mapped[:8], "little")) > size:
        raise ValueError("its header is longer than the file")
    tensors = {}
    for name, shape, dtype in _layout(mapped[8:start], size - start):
        tensors[name] = Deferred(tuple(shape), dtype, functools.partial(read, start, shape, dtype))
        start += math.prod(shape) * dtype.itemsize
    return tensors, hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _layout(header: bytes, size: int) -> list[tuple[str, list[int], np.dtype]]:
    """In the order of the file, whose `size` bytes of data they must fill exactly."""
    layout, end = [], 0
    try:
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = list(entry["shape"]), _DTYPES[entry["dtype"]]
            if not all(type(length) is int and length >= 0 for length in shape):
                raise ValueError(f"{name} has no valid shape")
            start, end = end, end + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"{name} is out of place")
            layout.append((name, shape, dtype))
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError("its header is malformed") from None
    if end != size:
        raise ValueError(f"it has {size:,} bytes of data instead of {end:,}")
    return layout


_CONTENT_FILES = {WEIGHTS_FILE, CONFIG_FILE, MODEL_FILE, TEMPLATE_FILE, *TOKENIZER_FILES}


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """True of a damaged bundle too, so that reading it can say which file is at fault."""
    folder = _whole(files.locate(path))
    if FORMAT.encode() in (files.read_if_present(folder / MANIFEST_FILE) or b""):
        return True
    names = files.names_in(folder)
    return WEIGHTS_FILE in names and CONFIG_FILE in names and "run.json" not in names


def write_bundle(out: str | os.PathLike[str], stored: StoredWeights) -> None:
    """`out` must be new, empty or an unchanged bundle. At every moment it reads as the old bundle or the new."""
    folder = files.locate(out)
    ownership.require_replaceable(folder, MANIFEST_FILE, "bundle")
    if files.is_remote(folder):
        _settle(folder)
        _write_files(folder / ownership.PENDING, stored)
        _settle(folder)
        return
    with staged(Path(folder).resolve()) as draft:
        _write_files(files.locate(draft), stored)
        ownership.require_replaceable(folder, MANIFEST_FILE, "bundle")  # Writing may have taken minutes.


def _whole(folder: epath.Path) -> epath.Path:
    """A manifest is written last, so a pending bundle that has one is whole, and the newer."""
    return folder / ownership.PENDING if MANIFEST_FILE in files.names_in(folder / ownership.PENDING) else folder


def _settle(folder: epath.Path) -> None:
    """Copies a whole pending bundle into place, and then removes whatever is pending."""
    pending = folder / ownership.PENDING
    if _whole(folder) == pending:
        names = files.read_versioned(pending / MANIFEST_FILE, FORMAT, FORMAT_VERSION)["files"].keys() & _CONTENT_FILES
        for name in _CONTENT_FILES.intersection(files.names_in(folder)) - names:
            (folder / name).unlink()
        for name in (*sorted(names), MANIFEST_FILE):
            (pending / name).copy(folder / name, overwrite=True)
        (pending / MANIFEST_FILE).unlink()
    for name in files.names_in(pending):
        (pending / name).unlink()


def read_bundle(path: str | os.PathLike[str]) -> StoredWeights:
    folder = _whole(files.locate(path))
    manifest = files.read_versioned(folder / MANIFEST_FILE, FORMAT, FORMAT_VERSION)
    checksums, origin = _read_manifest(folder, manifest)
    contents = {name: _read_file(folder, name, checksum) for name, checksum in checksums.items()}
    tokenizer = tokenizer_from_files({name: contents[name] for name in TOKENIZER_FILES if name in contents})
    template = migrate.template(manifest["kind"], tokenizer)
    if TEMPLATE_FILE in contents:
        template = template_from_json(contents[TEMPLATE_FILE], tokenizer)
    model_config = model_config_from(contents.get(MODEL_FILE))
    return StoredWeights(
        contents[WEIGHTS_FILE],
        template,
        parse_saved(contents[CONFIG_FILE]).model_part(),
        manifest["step"],
        model_config,
        origin,
        "bfloat16" if manifest.get("precision") == "bfloat16" else "float32",
    )


def _small_files(stored: StoredWeights) -> dict[str, bytes]:
    contents = {CONFIG_FILE: stored.settings.text().encode(), TEMPLATE_FILE: files.to_json(stored.template.to_json())}
    if stored.model_config:
        contents[MODEL_FILE] = files.to_json(stored.model_config.to_json())
    return contents | stored.tokenizer.files()


def _write_files(folder: epath.Path, stored: StoredWeights) -> None:
    with files.writing(folder / WEIGHTS_FILE) as file:
        listed = {WEIGHTS_FILE: write_tensors(file, stored.weights)}
    for name, content in _small_files(stored).items():
        files.write_atomically(folder / name, content)
        listed[name] = len(content), files.sha256(content)
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "reloom_version": __version__,
        "kind": stored.kind,
        "step": int(stored.step),
        "origin": stored.origin and dataclasses.asdict(stored.origin.public()),
        "precision": stored.precision,
        "files": {name: {"bytes": size, "sha256": checksum} for name, (size, checksum) in listed.items()},
    }
    files.write_atomically(folder / MANIFEST_FILE, ownership.sealed(manifest))


def _read_manifest(folder: epath.Path, manifest: dict[str, Any]) -> tuple[dict[str, str], Origin | None]:
    required = {WEIGHTS_FILE, CONFIG_FILE} | migrate.descriptions_in_bundle(manifest["format_version"])
    try:
        checksums = {name: entry["sha256"] for name, entry in manifest["files"].items()}
        origin = None if manifest.get("origin") is None else Origin(**manifest["origin"])
        if (
            required < checksums.keys() <= _CONTENT_FILES  # Only known names, so that none points outside the folder.
            and manifest["kind"] in ("pairs", "text")
            and isinstance(manifest["step"], int)
            and (
                origin is None
                or (isinstance(origin.name, str) and all(isinstance(x, str | None) for x in vars(origin).values()))
            )
        ):
            return checksums, origin
    except (KeyError, TypeError, AttributeError):
        pass
    raise _damaged(folder, MANIFEST_FILE, "does not describe a bundle's files, kind and step")


def _read_file(folder: epath.Path, name: str, checksum: str) -> Any:
    """The weights, the config's text, a description's JSON, or a tokenizer's bytes."""
    content: Any
    try:
        with (folder / name).open("rb") as file:
            if name != WEIGHTS_FILE:
                actual = files.sha256(content := file.read())
            elif (size := (folder / name).stat().length) > MOST_READ_AT_ONCE and not files.is_remote(folder):
                content, actual = defer_tensors(file, size)
            else:
                require_room_for_weights(size)
                content, actual = read_tensors(file, size)
        if actual != checksum:
            raise _damaged(folder, name, f"does not match its checksum in {MANIFEST_FILE}")
        if name in (MODEL_FILE, TEMPLATE_FILE):
            return json.loads(content)
        return content.decode() if name == CONFIG_FILE else content
    except (FileNotFoundError, NotADirectoryError):
        raise _damaged(folder, name, "is missing") from None
    except UnicodeDecodeError:
        raise _damaged(folder, name, "is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, name, f"cannot be read ({error})") from None


def _damaged(folder: epath.Path, name: str, problem: str) -> UserError:
    return UserError(f"the bundle {folder} is damaged: {name} {problem}. Delete it, and copy or export it again.")
