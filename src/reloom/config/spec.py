"""`RunSpec`, the one description of a run, and how two sets of settings differ."""

import dataclasses
import functools
import glob
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from reloom.checks import OBJECTIVES, require_choice
from reloom.config.model import ModelConfig
from reloom.config.settings import MeshConfig, RunConfig, options_of
from reloom.config.statements import Config, Import, parse_saved
from reloom.data.download import public_name
from reloom.data.options import FEEDBACK, DataOptions, TokenizerOptions
from reloom.errors import UserError
from reloom.resources import SAMPLE_TRAIN

PATHS = ("data.train", "data.val", "tokenizer.model", "run.init_from", "run.teacher", "run.reward")
LENGTHS = ("run.minutes", "run.epochs", "run.steps")  # Each overrides those after it.
IN_PYTHON = "<python>"
SAVED = "the run's saved settings"


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """`resolve` makes it, the run stores it, and a resume starts from it. It holds no password or token."""

    settings: Config  # Once resolved: every binding that the run reads, defaults included, each with its origin.
    directory: Path  # Relative paths start here.
    presets: tuple[str, ...] | None = ()  # Those that it was made from. None if that is not known.
    local_config: Mapping[str, str] | None = None  # What ./config.gin said then, if the run read it unasked.
    model: ModelConfig | None = None

    @functools.cached_property
    def run(self) -> RunConfig:
        return options_of(RunConfig, "run", self.settings)

    @functools.cached_property
    def data(self) -> DataOptions:
        options = options_of(DataOptions, "data", self.settings)
        return dataclasses.replace(options, feedback=FEEDBACK.get(self.objective, ""))

    @functools.cached_property
    def tokenizer(self) -> TokenizerOptions:
        return options_of(TokenizerOptions, "tokenizer", self.settings)

    @functools.cached_property
    def mesh(self) -> MeshConfig:
        return options_of(MeshConfig, "mesh", self.settings)

    @property
    def length(self) -> str:
        """The one setting that decides how long the run is."""
        values = self.settings.by_key()
        return next((f"{key} = {values[key]}" for key in LENGTHS if values.get(key) is not None), "not set")

    @property
    def source(self) -> str | None:
        """`run.init_from`, as a name that leads to it from any directory."""
        return self._found("run.init_from")

    @property
    def teacher(self) -> str | None:
        return self._found("run.teacher")

    @property
    def reward(self) -> str | None:
        return self._found("run.reward")

    @property
    def objective(self) -> str:
        """As `run.objective`, but it can be read before gin has run."""
        require_choice("run.objective", name := self.settings.by_key().get("run.objective", "sft"), OBJECTIVES)
        return name

    def _found(self, key: str) -> str | None:
        if not isinstance(name := self.settings.by_key().get(key), str | None):
            raise UserError(f"{key} = {name!r} is not a path or a Hub id. Put the name in quotes.")
        return name and found_from(self.directory, name)

    @property
    def data_names(self) -> list[str]:
        values = self.data.train, self.data.val
        return [name for value in values if value for name in ([value] if isinstance(value, str) else value)]

    def likeliest_directory(self, places: Iterable[Path]) -> Path:
        """The first of the places from which the most of its relative paths lead to something."""
        values = self.settings.by_key()
        names = [*self.data_names, values.get("run.init_from") or "", SAMPLE_TRAIN * (self.data.train is None)]
        for statement in self.settings.imports:
            folder = os.path.relpath(statement.folder or self.directory, self.directory)
            names.append(os.path.join(folder, f"{statement.module.partition('.')[0]}*"))

        def count(place: Path) -> int:
            return sum(os.path.exists(place / name) or any(glob.iglob(name, root_dir=place)) for name in names)

        return Path(os.path.normpath(max((place for place in places if place.is_dir()), key=count, default=Path.cwd())))

    def with_settings(self, settings: Config) -> "RunSpec":
        return dataclasses.replace(self, settings=settings)

    def to_json(self) -> dict[str, Any]:
        """Without the model, which has a file of its own."""
        return {
            "settings": [[b.key, repr(b.value), b.origin, b.via] for b in self.settings.bindings],
            "imports": {
                i.module: i.folder and os.path.relpath(i.folder, self.directory) for i in self.settings.imports
            },
            "directory": str(self.directory),
            "presets": self.presets,
            "local_config": self.local_config,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], model: ModelConfig | None = None) -> "RunSpec":
        rows, directory, presets = stored["settings"], Path(stored["directory"]), stored["presets"]
        parsed = parse_saved("".join(f"{key} = {value}\n" for key, value, _, _ in rows))
        bindings = tuple(
            dataclasses.replace(binding, where=SAVED, origin=origin, via=via)
            for binding, (_, _, origin, via) in zip(parsed.bindings, rows, strict=True)
        )
        imports = tuple(Import(name, SAVED, at and directory / at) for name, at in stored["imports"].items())
        return cls(Config(imports, bindings), directory, presets and tuple(presets), stored["local_config"], model)


def reward_setting(function: Callable[..., Any]) -> str:
    """What a run stores of a reward that was given as a function."""
    return f"{IN_PYTHON}:{getattr(function, '__name__', type(function).__name__)}"


def found_from(directory: Path, name: str) -> str:
    """A local name as an absolute path. A Hub id, or any other name that is not there, stays as it is."""
    path = directory / os.path.expanduser(name)
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):  # A reward.
        return f"{found_from(directory, file)}:{function}"
    return os.path.abspath(path) if os.path.exists(path) else name


def map_paths(config: Config, change: Callable[[str], str], keys: tuple[str, ...] = PATHS) -> Config:
    """Applies `change` to each name of a file, a URL or a model."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, str) and value else value

    bindings = (dataclasses.replace(b, value=changed(b.value)) if b.key in keys else b for b in config.bindings)
    return Config(config.imports, tuple(bindings))


def split_secrets(config: Config) -> tuple[Config, dict[str, str]]:
    """The settings with public names for their URLs, and the full URL of each name that had a secret."""
    names: dict[str, str] = {}

    def public(url: str) -> str:
        if url not in names:
            name = public_name(url)
            taken = sum(public_name(other) == name for other in names)
            names[url] = f"{name}#{taken + 1}" if taken else name
        return names[url]

    config = config.last_of_each()
    for key in PATHS:  # In a fixed order, so that the same URLs get the same names again.
        config = map_paths(config, public, (key,))
    return config, {name: url for url, name in names.items() if name != url}


def is_training_only(key: str) -> bool:
    """Whether a setting of a model changes neither its weights' meaning nor what it computes when used."""
    return key.startswith("recompute.") or key.endswith(("dropout", ".chunk_tokens"))
