"""run.json, which lists a run's own files and their checksums, and the reading and writing of those files."""

import logging
from pathlib import Path
from typing import Any

from etils import epath

from reloom.errors import UserError
from reloom.store import files, ownership
from reloom.store.stored import CONFIG_FILE

logger = logging.getLogger(__name__)

FORMAT = "reloom-run"
FORMAT_VERSION = 2
INDEX_FILE = "run.json"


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
