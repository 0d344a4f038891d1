"""A run's folder, on a disk or on object storage: its record, config, tokenizer, metrics and events."""

import contextlib
import dataclasses
import json
import logging
import os
import shlex
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etils import epath

from reloom.data.sources import Pins
from reloom.data.template import Template, plain_template, template_from_json
from reloom.data.tokenizer import Tokenizer, tokenizer_from_files
from reloom.errors import ReloomError, UserError
from reloom.parallel import hosts
from reloom.resources import user_cache
from reloom.store import files, ownership, steps
from reloom.store.bundle import is_bundle
from reloom.store.locks import DiskLock, Lease
from reloom.store.results import MetricsLog
from reloom.store.stored import CONFIG_FILE, MODEL_FILE, TEMPLATE_FILE, Origin, model_config_from

if TYPE_CHECKING:
    from reloom.config.model import ModelConfig

logger = logging.getLogger(__name__)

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


class Index:
    """As it was when this object was made. Changes to `fields` last once `write` is called."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self.fields: dict[str, Any] = {"format": FORMAT, "files": {}, "tokenizer": None, "record": None}
        # Version 1 has none of these.
        self.fields["descriptions"] = {}  # The SHA-256 of model.json and of template.json.
        self.fields["written"] = {}  # For each of `files`, the SHA-256 of what the run wrote there.
        self.fields["config"] = None  # The text that counts. config.gin is a copy for people, who may edit it.
        self.fields["has_saved"] = None
        if (path := folder / INDEX_FILE).exists():
            stored = files.read_versioned(path, FORMAT, FORMAT_VERSION)
            if stored.pop("sha256", None) != files.sha256(files.to_json(stored)):
                raise UserError(f"{path} is damaged or was edited. Restore it from a copy, or use another folder.")
            self.fields |= stored

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def write(self, **changes: Any) -> None:
        if not files.is_remote(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        self.fields |= changes | {"format_version": FORMAT_VERSION}
        sealed = self.fields | {"sha256": files.sha256(files.to_json(self.fields))}
        _write_if_changed(self._folder / INDEX_FILE, files.to_json(sealed))

    def path(self, name: str) -> epath.Path:
        """Where the run keeps its file of that name."""
        return self._folder / self["files"].get(name, name)

    def store(self, name: str, content: bytes) -> None:
        """The index lists a file and its checksum before it is written, so any other content is the user's own."""
        listed, written, new = self["files"], self["written"], files.sha256(content)
        known = written.get(name) or list((self["tokenizer"] or {}).get("sha256", {}).values())
        if name in listed and not ownership.is_replaceable(path := self.path(name), [*known, new]):
            if name in written or name != CONFIG_FILE:
                listed[name] = ownership.free_name(self._folder, name)
                logger.info(f"{path} was edited, so it stays as it is. The run's own is now {listed[name]}.")
            else:
                ownership.set_aside(path)
        if name not in listed:
            # A config.gin in the working folder would become the default for the user's next command.
            is_here = not files.is_remote(self._folder) and Path(self._folder).resolve() == Path.cwd()
            listed[name] = ownership.free_name(self._folder, f"run-{name}" if name == CONFIG_FILE and is_here else name)
        if (found := ownership.checksum(self.path(name))) != new or name not in written:
            written[name] = sorted({found or new, new})
            self.write()
        _write_if_changed(self.path(name), content)

    def read(self, name: str, checksum: str | None = None) -> bytes:
        content = files.read_if_present(self.path(name)) if name in self["files"] else None
        if content is None or checksum not in (None, files.sha256(content)):
            problem = "is missing" if content is None else "is not the file that this run saved"
            raise UserError(f"{self.path(name)} {problem}. Restore it from a copy, or start afresh with another -dir.")
        return content


def _write_if_changed(path: epath.Path, content: bytes) -> None:
    if files.read_if_present(path) != content:
        files.write_atomically(path, content)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.locate(path)
        self.is_remote = files.is_remote(self.path)
        self.checkpoints_dir = self.path / "checkpoints"
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        if self.is_remote:  # Memory maps and Trax's event writer need a real disk.
            local = user_cache() / "runs" / files.sha256(str(self.path).encode())[:16]
            self.cache_dir, self._events = local / "cache", epath.Path(local / "events")
        else:
            self.cache_dir, self._events = Path(self.path) / "cache", self.path
        self._lease: Lease | None = None
        self._uploaded_sizes: dict[Path, int] = {}

    @property
    def events_dir(self) -> str:
        return str(files.plain_alias(self._events))

    @contextlib.contextmanager
    def claim(self) -> Iterator["RunFolder"]:
        """Makes this run the folder's only writer. All hosts call it."""
        with contextlib.ExitStack() as held:
            hosts.from_chief(lambda: self._take(held))
            if hosts.host_count() > 1:
                self._require_shared()
            self._events.mkdir(parents=True, exist_ok=True)
            yield self

    def require_still_claimed(self) -> None:
        if self._lease:
            self._lease.require_held()

    def read_record(self) -> RunRecord | None:
        return (stored := Index(self.path)["record"]) and RunRecord.from_json(stored)

    def holds_out_groups(self) -> bool:
        record = self.read_record() if self.has_checkpoints() else None
        return record is None or record.holds_out_groups

    def pins(self) -> Pins:
        record = self.read_record() if self.has_checkpoints() else None
        return Pins(record.reads_splits, dict(record.commits)) if record else Pins()

    def write_record(
        self, record: RunRecord, config_text: str, template: Template, model_config: "ModelConfig | None"
    ) -> None:
        """Once there are checkpoints, the template and the model that they were trained with stay."""
        if not hosts.is_chief():
            return
        index, has_saved = Index(self.path), self.has_checkpoints()
        self._store_tokenizer(index, template.tokenizer)
        index.store(CONFIG_FILE, config_text.encode())
        if index["descriptions"] and not has_saved:
            index.write(descriptions={}, record=None)  # A kill from here on leaves no record, never a mixture.
        for name, description in {TEMPLATE_FILE: template, MODEL_FILE: model_config}.items():
            if description and name not in index["descriptions"]:
                index.store(name, content := files.to_json(description.to_json()))
                index["descriptions"][name] = files.sha256(content)
        index.write(record=dataclasses.asdict(record), config=config_text, has_saved=has_saved)

    def note_saved(self) -> None:
        """From now on, having no checkpoint means that they were lost."""
        if (index := Index(self.path))["record"] and not index["has_saved"]:
            index.write(has_saved=True)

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
        index = Index(self.path)
        try:
            return index["config"] or index.read(CONFIG_FILE).decode()
        except UnicodeDecodeError:
            raise UserError(f"the {CONFIG_FILE} of {self.path} is not UTF-8 text. Restore it from a copy.") from None

    def config_file(self) -> tuple[epath.Path, bool | None]:
        """Where it is, and whether it differs from what the run wrote. Format version 1 cannot tell."""
        index = Index(self.path)
        path = index.path(CONFIG_FILE)
        if index["config"] is None:
            return path, None
        content = files.read_if_present(path)
        return path, content is not None and files.sha256(content) not in index["written"][CONFIG_FILE]

    def read_tokenizer(self) -> Tokenizer | None:
        index = Index(self.path)
        if index["tokenizer"] is None:
            return None
        return tokenizer_from_files({name: index.read(name, sha) for name, sha in index["tokenizer"]["sha256"].items()})

    def write_tokenizer(self, tokenizer: Tokenizer) -> None:
        if hosts.is_chief():
            self._store_tokenizer(index := Index(self.path), tokenizer)
            index.write()

    def has_checkpoints(self) -> bool:
        return bool(steps.finished(self.checkpoints_dir))

    def require_checkpoints_kept(self) -> None:
        """Starting afresh would wipe the metrics of a run whose checkpoints may only have been moved."""
        has_saved = Index(self.path)["has_saved"]
        if has_saved is None:  # Format version 1 saved after its first evaluation, and a kill then left a draft.
            left = [name for name in files.names_in(self.checkpoints_dir) if name[0].isdecimal()]
            was_evaluated = any("val_loss" in report for report in self.metrics.read())
            has_saved = any(".damaged" in name for name in left) or (was_evaluated and not left)
        if has_saved and not self.has_checkpoints():
            raise UserError(
                f"{self.path} has trained, but its checkpoints are missing. "
                f"Restore {self.checkpoints_dir} from a copy, or start afresh with another -dir."
            )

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
            self.require_checkpoints_kept()
        elif is_bundle(self.path):
            raise UserError(
                f"{self.path} is a bundle, which is never written to. "
                f"To train from its weights, use -init_from {shlex.quote(str(self.path))} with another -dir."
            )
        elif any(map(str.isdecimal, files.names_in(self.checkpoints_dir))) or files.read_if_present(self.metrics.path):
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

    def _store_tokenizer(self, index: Index, tokenizer: Tokenizer) -> None:
        contents = tokenizer.files()
        checksums = {name: files.sha256(content) for name, content in contents.items()}
        if index["tokenizer"] and index["tokenizer"]["sha256"] != checksums:
            if self.has_checkpoints():
                raise UserError(
                    f"the checkpoints in {self.path} were trained with another tokenizer. Use another -dir."
                )
            index.write(tokenizer=None, record=None)  # A kill from here on leaves no tokenizer, never half of one.
        for name, content in contents.items():
            index.store(name, content)
        index.fields["tokenizer"] = {"sha256": checksums}

    def _read_description(self, name: str) -> Any:
        index = Index(self.path)
        checksum = index["descriptions"].get(name)
        return checksum and json.loads(index.read(name, checksum))
