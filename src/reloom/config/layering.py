"""Lays what a command gives over a run's saved settings, or over the default config. The last binding wins."""

import dataclasses
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reloom import resources
from reloom.config import statements
from reloom.config.spec import LENGTHS, PATHS, RunSpec, found_from, map_paths, split_secrets
from reloom.config.statements import Binding, Change, Config, bound, diff
from reloom.config.trax_files import for_training
from reloom.data.download import redacted
from reloom.errors import without_secrets

LOCAL_CONFIG = "config.gin"


class Given(NamedTuple):
    """What a command says."""

    file: Config | None  # That of -config.
    overrides: Config  # -gin, and then the other flags.


class Draft(NamedTuple):
    """A run's settings before its source and the defaults have had their say."""

    spec: RunSpec
    chosen: Config  # The part of them that comes from this command.
    addresses: dict[str, str]  # The full URLs, which no spec holds.
    saved: RunSpec | None = None  # What it goes on from.


def load_config(
    file_or_preset: str | Path | None, bindings: Sequence[str] = (), flags: dict[str, Any] | None = None
) -> Given:
    """`flags` maps gin keys, such as 'run.steps', to the values that flags gave them."""
    overrides = Config()
    for binding in bindings:
        overrides += statements.parse(binding, f"-gin {redacted(binding)!r}")
    overrides += bound(flags or {}, "the command line")
    return Given(statements.read(file_or_preset) if file_or_preset else None, overrides)


def draft(given: Given, saved: RunSpec | None = None, has_trained: bool = False) -> Draft:
    """A run with no checkpoint yet starts again as it was saved, unless the command describes a run of its own."""
    says_nothing = given.file is None and all(binding.key in LENGTHS for binding in given.overrides.bindings)
    if saved and (has_trained or (says_nothing and not local_edits(saved))):
        return _continued(given, saved)
    file, local = given.file, None
    # The default config's rate would wreck a trained model.
    if file is None and (not given.overrides.find("run.init_from") or _has_own_config()):
        file = _default_config()
        local = _own_lines(file)
    config, addresses = _read(file, given.overrides)
    return Draft(RunSpec(config, Path.cwd(), presets_of(config), local), config, addresses)


def leaves_the_model_open(given: Given) -> bool:
    """Whether a command says nothing of the model or the tokenizer, nor sets a rate that was meant for the default."""
    chosen = ("model", "init_from", "optimizer", "learning_rate", "freeze", "objective")
    is_neutral = (b.selector in ("run", "data", "mesh") and b.parameter not in chosen for b in given.overrides.bindings)
    return given.file is None and all(is_neutral) and not _has_own_config()


def over(base: Config, later: Config) -> Config:
    """`later` over `base`. What it changes takes effect, even where a line of `base` would have the last word."""
    old, new = base.by_key(), later.by_key()
    changed = new.keys() - old.keys() | diff(old, new).keys()
    moved = [binding for binding in later.bindings if binding.key in changed]

    def shadows(binding: Binding) -> bool:
        """Spelling defaults out gave each model, block and scope a copy of what it took from a wider setting."""
        wider = [other for other in moved if other.parameter == binding.parameter and not other.scope]
        is_copy = any(b.selector == "sizes" or (binding.scope and binding.selector.endswith(b.selector)) for b in wider)
        return is_copy and binding.origin in ("default", "saved", "source") and binding.selector != "sizes"

    set_lengths = [index for index, key in enumerate(LENGTHS) if key in changed and new[key] is not None]
    unset = dict.fromkeys(LENGTHS[: min(set_lengths, default=0)])
    return base.where(lambda binding: not shadows(binding)) + bound(unset, "the new length", "default") + later


def presets_of(config: Config) -> tuple[str, ...]:
    return tuple(sorted({binding.via for binding in config.bindings if binding.via}))


def local_edits(saved: RunSpec) -> dict[str, Change]:
    """How the ./config.gin that a run began with has changed since."""
    if saved.local_config is None or saved.directory != Path.cwd() or not os.path.isfile(LOCAL_CONFIG):
        return {}
    then, now = saved.local_config, _own_lines(_default_config())
    if not _has_own_config():
        then = {**then, "include": now["include"]}  # A release may choose other parts, as it may change a preset.
    absent = dict.fromkeys([*then, *now], "not set")
    return diff(absent | dict(then), absent | now)


def _continued(given: Given, saved: RunSpec) -> Draft:
    """What the user gives counts. What a preset would give does not, unless it is another preset than the run's."""
    has_macro = any(not binding.parameter for binding in given.overrides.bindings)
    file = _default_config() if given.file is None and has_macro else given.file  # It says what the macro sets.
    config, addresses = _read(file, given.overrides)

    def counts(binding: Binding) -> bool:
        if binding.via is None:
            return True
        if given.file is None:
            return False
        return binding.key == "run.model" if saved.presets is None else binding.via not in saved.presets

    chosen, start = config.where(counts), saved
    if not saved.settings.find("run.steps"):  # All but the model's settings were lost, so the command fills them in.
        rest = _read(_default_config() if file is None else file, given.overrides)[0]
        start = saved.with_settings(rest.where(lambda b: b.selector in ("run", "data")) + saved.settings)
    if any(chosen.find(key) for key in PATHS):
        start = _seen_from(Path.cwd(), start)
    presets = saved.presets if saved.presets is None else tuple(sorted({*saved.presets, *presets_of(chosen)}))
    spec = dataclasses.replace(start, settings=over(start.settings, chosen).last_of_each(), presets=presets)
    if given.file is not None:
        spec = dataclasses.replace(spec, local_config=None)
    return Draft(spec, chosen, addresses, saved)


def _seen_from(directory: Path, spec: RunSpec) -> RunSpec:
    """The same spec, for paths that start from `directory`."""

    def found(name: str) -> str:
        is_pattern = glob.has_magic(name) and glob.glob(name, root_dir=spec.directory, recursive=True)
        return os.path.join(glob.escape(str(spec.directory)), name) if is_pattern else found_from(spec.directory, name)

    if directory == spec.directory:
        return spec
    return dataclasses.replace(spec, settings=map_paths(spec.settings, found), directory=directory)


def _read(file: Config | None, overrides: Config) -> tuple[Config, dict[str, str]]:
    return split_secrets(for_training(statements.expand_macros((file or Config()) + overrides)))


def _has_own_config() -> bool:
    """In a clone, ./config.gin is the packaged one."""
    return os.path.isfile(LOCAL_CONFIG) and Path(LOCAL_CONFIG).read_bytes() != resources.DEFAULT_CONFIG.read_bytes()


def _default_config() -> Config:
    is_local = os.path.isfile(LOCAL_CONFIG)
    file = statements.read(LOCAL_CONFIG if is_local else resources.DEFAULT_CONFIG)
    return file.through(LOCAL_CONFIG, "user" if is_local else "default")


def _own_lines(file: Config) -> dict[str, str]:
    """As the run stores them. The presets that it includes are given by name alone."""
    lines = {b.key: without_secrets(repr(b.value)) for b in file.bindings if b.via == LOCAL_CONFIG}
    return lines | {"include": ", ".join(name for name in presets_of(file) if name != LOCAL_CONFIG)}
