"""A run's folder, on a disk or on object storage: its settings, tokenizer, metrics and events."""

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
from typing import Any

from etils import epath

from reloom.config.model import ModelConfig
from reloom.config.spec import RunSpec, map_paths
from reloom.data.sources import Locations
from reloom.data.templates import Template, template_from_json
from reloom.data.tokenizer import Tokenizer, tokenizer_from_files
from reloom.errors import ReloomError, UserError
from reloom.parallel import hosts
from reloom.resources import user_cache
from reloom.store import files, migrate, ownership, steps
from reloom.store.bundle import is_bundle
from reloom.store.locks import DiskLock, Lease
from reloom.store.results import MetricsLog, Report
from reloom.store.stored import CONFIG_FILE, MODEL_FILE, TEMPLATE_FILE, Origin, model_config_from

logger = logging.getLogger(__name__)

FORMAT = "reloom-run"
FORMAT_VERSION = 3
INDEX_FILE = "run.json"
TRAINING_DATA, VALIDATION_DATA = "training data", "validation data"
SHARING_SECONDS = 10.0  # A network file system may take a moment to show a new file to another host.


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What a run found out about itself, beside its settings."""

    data: dict[str, str]  # The sizes and fingerprints of its tokenizer and its data.
    kind: str
    model: str
    parameters: int
    tokenizer_fingerprint: str
    origin: Origin | None = None
    revisions: dict[str, str] = dataclasses.field(default_factory=dict)  # As in `Locations`.
    has_older_readers: bool = False  # Whether `data` is from a release that made other examples of some files.
    scored_after: int = 0  # Scores up to this step are of other examples, so they cannot choose the best checkpoint.
    precision: str = "float32"  # As in `StoredWeights`.
    validation_text: str | None = None  # Its fingerprint, by which runs with different tokenizers can be compared.
    judge: str | None = None  # The fingerprint of its reward, or of the model that its gains are measured from.


class Index:
    """run.json, as it was when this object was made. Changes to `fields` last once `write` is called."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self.fields: dict[str, Any] = {
            "format": FORMAT,
            "spec": None,  # The settings that count. config.gin is a copy for people, who may edit it.
            "way_back": None,  # From this folder to the spec's directory, in case the two are moved together.
            "record": None,
            "has_saved": False,
            "files": {},  # The name under which each of the run's files lies.
            "written": {},  # For each of those, the SHA-256 of what the run wrote there.
            "tokenizer": None,
            "descriptions": {},  # The SHA-256 of model.json and of template.json.
        }
        self.old_addresses: dict[str, str] | None = None  # The full URLs of an earlier format. Never written back.
        if (path := folder / INDEX_FILE).exists():
            stored = files.read_versioned(path, FORMAT, FORMAT_VERSION)
            if stored.pop("sha256", None) != files.sha256(files.to_json(stored)):
                raise UserError(f"{path} is damaged or was edited. Restore it from a copy, or use another folder.")
            if stored["format_version"] < FORMAT_VERSION:
                stored, self.old_addresses = migrate.run_index(folder, stored)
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
            listed[name] = ownership.free_name(self._folder, name)
            logger.info(f"{path} was edited, so it stays as it is. The run's own is now {listed[name]}.")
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

    @property
    def records_dir(self) -> Path:
        """Where data that was given as Python values lies."""
        return self.cache_dir.with_name("records")

    def read_spec(self) -> RunSpec | None:
        """Its paths lead to the run's files from any directory, also once they have all moved."""
        index = Index(self.path)
        if not (stored := index["record"] and index["spec"]):
            return None
        spec = RunSpec.from_json(stored, self.read_model_config())
        places = [Path(self.path, index["way_back"])] if index["way_back"] else []
        places += [spec.directory, *[Path.cwd()] * bool(spec.data.train)]
        if (found := spec.likeliest_directory(places)) != spec.directory:
            spec = RunSpec.from_json(stored | {"directory": found}, spec.model)

        def kept(name: str) -> str:
            moved = self.records_dir / Path(name).name
            return str(moved) if Path(name).parent.name == moved.parent.name and moved.is_file() else name

        return spec.with_settings(map_paths(spec.settings, kept))

    def read_record(self) -> RunRecord | None:
        stored = Index(self.path)["record"]
        return stored and RunRecord(**stored | {"origin": stored["origin"] and Origin(**stored["origin"])})

    def locations(self) -> Locations:
        """Where the names of the run's data lead."""
        spec, record, addresses = self.read_spec(), self.read_record(), Index(self.path).old_addresses
        if spec is None or record is None:
            return Locations()
        kept = {} if addresses is None else migrate.kept_downloads(spec, addresses)
        return Locations(spec.directory, addresses or {}, kept | record.revisions)

    def scored_after(self) -> int:
        record = self.read_record()
        return record.scored_after if record else 0

    def read_reports(self) -> list[Report]:
        """The lines of metrics.jsonl, without the scores that later ones cannot be compared with."""
        after = self.scored_after()
        return [
            {name: value for name, value in line.items() if line["step"] > after or not name.startswith("val_")}
            for line in self.metrics.read()
        ]

    def write_run(self, spec: RunSpec, record: RunRecord, template: Template) -> None:
        """Once there are checkpoints, the template and the model that they were trained with stay."""
        if not hosts.is_chief():
            return
        index, has_saved = Index(self.path), self.has_checkpoints()
        self._store_tokenizer(index, template.tokenizer)
        index.store(CONFIG_FILE, spec.settings.text().encode())
        if index["descriptions"] and not has_saved:
            index.write(descriptions={}, record=None)  # A kill from here on leaves no record, never a mixture.
        for name, description in {TEMPLATE_FILE: template, MODEL_FILE: spec.model}.items():
            if description and name not in index["descriptions"]:
                index.store(name, content := files.to_json(description.to_json()))
                index["descriptions"][name] = files.sha256(content)
        way_back = None if self.is_remote else os.path.relpath(spec.directory, self.path)
        index.write(spec=spec.to_json(), way_back=way_back, record=dataclasses.asdict(record), has_saved=has_saved)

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
        return template_from_json(stored, tokenizer) if stored else migrate.template(record.kind, tokenizer)

    def read_model_config(self) -> ModelConfig | None:
        return model_config_from(self._read_description(MODEL_FILE))

    def edited_config(self) -> epath.Path | None:
        """The copy of the settings, if it is no longer what the run wrote."""
        index = Index(self.path)
        content = files.read_if_present(path := index.path(CONFIG_FILE))
        return (
            path if content is not None and files.sha256(content) not in index["written"].get(CONFIG_FILE, ()) else None
        )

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
        if Index(self.path)["has_saved"] and not self.has_checkpoints():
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
