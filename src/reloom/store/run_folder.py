"""A run's folder, on a disk or on object storage: its record, config, tokenizer, metrics and events."""

import contextlib
import dataclasses
import json
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reloom.data.template import Template, plain_template, template_from_json
from reloom.data.tokenizer import Tokenizer, tokenizer_from_files
from reloom.errors import ReloomError, UserError
from reloom.parallel import hosts
from reloom.resources import user_cache
from reloom.store import files, ownership
from reloom.store.bundle import is_bundle
from reloom.store.locks import DiskLock, Lease
from reloom.store.metrics import MetricsLog
from reloom.store.stored import CONFIG_FILE, MODEL_FILE, TEMPLATE_FILE, Origin, model_config_from

if TYPE_CHECKING:
    from reloom.config.model import ModelConfig

FORMAT = "reloom-run"
FORMAT_VERSION = 2
INDEX_FILE = "run.json"
SHARING_SECONDS = 10.0  # A network file system may take a moment to show a new file to another host.


@dataclasses.dataclass(frozen=True)
class RunRecord:
    identity: dict[str, str]  # What must stay the same for the run to resume.
    kind: str
    model: str
    parameters: int
    tokenizer_fingerprint: str
    origin: Origin | None = None


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.locate(path)
        self.is_remote = files.is_remote(self.path)
        self.checkpoints_dir = self.path / "checkpoints"
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        if self.is_remote:  # Memory maps and Trax's event writer need a real disk.
            local = user_cache() / "runs" / files.sha256(str(self.path).encode())[:16]
            self.cache_dir, self.events_dir = local / "cache", str(local / "events")
        else:
            self.cache_dir, self.events_dir = Path(self.path) / "cache", str(self.path)
        self._lease: Lease | None = None
        self._uploaded_sizes: dict[Path, int] = {}

    @contextlib.contextmanager
    def claim(self) -> Iterator["RunFolder"]:
        """Makes this run the folder's only writer. All hosts call it."""
        with contextlib.ExitStack() as held:
            hosts.from_chief(lambda: self._take(held))
            if hosts.host_count() > 1:
                self._require_shared()
            Path(self.events_dir).mkdir(parents=True, exist_ok=True)
            yield self

    def require_still_claimed(self) -> None:
        if self._lease:
            self._lease.require_held()

    def read_record(self) -> RunRecord | None:
        if not (record := self._read_index()["record"]):
            return None
        known = {field.name: record.get(field.name) for field in dataclasses.fields(RunRecord)}
        return RunRecord(**known | {"origin": known["origin"] and Origin(**known["origin"])})

    def write_record(
        self, record: RunRecord, config_text: str, template: Template, model_config: "ModelConfig | None"
    ) -> None:
        """Once there are checkpoints, the template and the model that they were trained with stay."""
        if not hosts.is_chief():
            return
        index = self._read_index()
        self._store_tokenizer(index, template.tokenizer)
        self._store(index, CONFIG_FILE, config_text.encode())
        if index["descriptions"] and not self.has_checkpoints():
            index.update(descriptions={}, record=None)  # A kill from here on leaves no record, never a mixture.
            self._write_index(index)
        for name, description in {TEMPLATE_FILE: template, MODEL_FILE: model_config}.items():
            if description and name not in index["descriptions"]:
                self._store(index, name, content := files.to_json(description.to_json()))
                index["descriptions"][name] = files.sha256(content)
        self._write_index({**index, "record": dataclasses.asdict(record)})

    def read_template(self) -> Template | None:
        """With its tokenizer. None until the run has a record."""
        record, tokenizer = self.read_record(), self.read_tokenizer()
        if record is None or tokenizer is None:
            return None
        stored = self._read_description(TEMPLATE_FILE)
        return template_from_json(stored, tokenizer) if stored else plain_template(record.kind, tokenizer)

    def read_model_config(self) -> "ModelConfig | None":
        return model_config_from(self._read_description(MODEL_FILE))

    def read_config(self) -> str:
        content = self._read_stored(self._read_index(), CONFIG_FILE)
        try:
            return content.decode()
        except UnicodeDecodeError:
            raise UserError(f"the {CONFIG_FILE} of {self.path} is not UTF-8 text. Restore it from a copy.") from None

    def read_tokenizer(self) -> Tokenizer | None:
        index = self._read_index()
        if index["tokenizer"] is None:
            return None
        checksums = index["tokenizer"]["sha256"]
        return tokenizer_from_files({name: self._read_checked(index, name, checksums[name]) for name in checksums})

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        if hosts.is_chief():
            index = self._read_index()
            self._store_tokenizer(index, tokenizer)
            self._write_index(index)

    def has_checkpoints(self) -> bool:
        return any(name.isdecimal() for name in files.names_in(self.checkpoints_dir))

    def sync_events(self) -> None:
        """Copies TensorBoard's files to object storage. On a disk they are already in place."""
        if not self.is_remote or not hosts.is_chief():
            return
        for local in Path(self.events_dir).rglob("*tfevents*"):
            if (size := local.stat().st_size) != self._uploaded_sizes.get(local):
                (self.path / local.relative_to(self.events_dir).as_posix()).write_bytes(local.read_bytes())
                self._uploaded_sizes[local] = size

    def _take(self, held: contextlib.ExitStack) -> None:
        try:
            self._require_usable()
            if not self.is_remote:
                self.path.mkdir(parents=True, exist_ok=True)
            lock = Lease(self.path) if self.is_remote else DiskLock(self.path)
            lock.acquire()
        except Exception as error:  # Storage clients raise their own kinds.
            if not self.is_remote or isinstance(error, ReloomError):
                raise
            raise UserError(f"cannot use {self.path}: {error}. Check the bucket and your access to it.") from None
        held.callback(lock.release)
        self._lease = lock if isinstance(lock, Lease) else None

    def _require_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give -dir a folder.")
        if (self.path / INDEX_FILE).exists():
            self._read_index()
        elif is_bundle(self.path):
            raise UserError(
                f"{self.path} is a bundle, which is never written to. "
                f"To train from its weights, use -init_from {self.path} with another -dir."
            )
        elif self.has_checkpoints() or files.read_if_present(self.metrics.path):
            raise UserError(
                f"{self.path} holds checkpoints or metrics but no {INDEX_FILE}, so they are not a run that can "
                "resume. Move them away, or choose another -dir."
            )

    def _require_shared(self) -> None:
        probe = self.path / hosts.from_chief(self._leave_probe)
        try:
            patience = time.monotonic() + SHARING_SECONDS
            while not (seen := probe.name in files.names_in(self.path)) and time.monotonic() < patience:
                time.sleep(0.2)
            blind = [str(host) for host, sees in enumerate(hosts.exchange(seen)) if not sees]
        finally:
            if hosts.is_chief():
                probe.unlink(missing_ok=True)
        if blind:
            raise UserError(
                f"the hosts do not share the run folder {self.path}: host {', '.join(blind)} cannot see what host 0 "
                "writes there. Give all of them one -dir, on a shared disk or on object storage (gs://BUCKET/PATH)."
            )

    def _leave_probe(self) -> str:
        name = f".probe-{uuid.uuid4().hex}"
        (self.path / name).write_bytes(b"")
        return name

    def _read_index(self) -> dict[str, Any]:
        index: dict[str, Any] = {"format": FORMAT, "files": {}, "tokenizer": None, "record": None}
        index["descriptions"] = {}  # The SHA-256 of model.json and of template.json, which version 1 lacks.
        index["written"] = {}  # For each of `files`, the SHA-256 of what the run wrote there.
        path = self.path / INDEX_FILE
        if not path.exists():
            return index
        stored = files.read_versioned(path, FORMAT, FORMAT_VERSION)
        if stored.pop("sha256", None) != files.sha256(files.to_json(stored)):
            raise UserError(f"{path} is damaged or was edited. Restore it from a copy, or use another folder.")
        return index | stored

    def _write_index(self, index: dict[str, Any]) -> None:
        if not self.is_remote:
            self.path.mkdir(parents=True, exist_ok=True)
        index = index | {"format_version": FORMAT_VERSION}
        self._write_if_changed(INDEX_FILE, files.to_json({**index, "sha256": files.sha256(files.to_json(index))}))

    def _store_tokenizer(self, index: dict[str, Any], tokenizer: Tokenizer) -> None:
        contents = tokenizer.files()
        checksums = {name: files.sha256(content) for name, content in contents.items()}
        if index["tokenizer"] and index["tokenizer"]["sha256"] != checksums:
            if self.has_checkpoints():
                raise UserError(
                    f"the checkpoints in {self.path} were trained with another tokenizer. Use another -dir."
                )
            index.update(tokenizer=None, record=None)  # A kill from here on leaves no tokenizer, never half of one.
            self._write_index(index)
        for name, content in contents.items():
            self._store(index, name, content)
        index["tokenizer"] = {"sha256": checksums}

    def _store(self, index: dict[str, Any], name: str, content: bytes) -> None:
        """The index lists a file and its checksum before it is written, so any other content is the user's own."""
        path, new = self.path / index["files"].get(name, name), files.sha256(content)
        known = index["written"].get(name) or list((index["tokenizer"] or {}).get("sha256", {}).values())
        if name in index["files"] and not ownership.is_replaceable(path, [*known, new]):
            if name in index["written"] or name != CONFIG_FILE:
                del index["files"][name]
            else:
                ownership.set_aside(path)
        if name not in index["files"]:
            # A config.gin in the working folder would become the default for the user's next command.
            is_default_config = name == CONFIG_FILE and not self.is_remote and Path(self.path).resolve() == Path.cwd()
            index["files"][name] = ownership.free_name(self.path, f"run-{name}" if is_default_config else name)
        if (found := ownership.checksum(self.path / index["files"][name])) != new or name not in index["written"]:
            index["written"][name] = sorted({found or new, new})
            self._write_index(index)
        self._write_if_changed(index["files"][name], content)

    def _write_if_changed(self, name: str, content: bytes) -> None:
        if files.read_if_present(self.path / name) != content:
            files.write_atomically(self.path / name, content)

    def _read_description(self, name: str) -> Any:
        index = self._read_index()
        checksum = index["descriptions"].get(name)
        return checksum and json.loads(self._read_checked(index, name, checksum))

    def _read_checked(self, index: dict[str, Any], name: str, checksum: str) -> bytes:
        content = self._read_stored(index, name)
        if files.sha256(content) != checksum:
            raise UserError(
                f"{self.path / index['files'][name]} is not the file that this run saved. "
                "Restore it from a copy, or start afresh with another -dir."
            )
        return content

    def _read_stored(self, index: dict[str, Any], name: str) -> bytes:
        path = self.path / index["files"].get(name, name)
        content = files.read_if_present(path) if name in index["files"] else None
        if content is None:
            raise UserError(f"{path} is missing. Restore it from a copy, or start afresh with another -dir.")
        return content
