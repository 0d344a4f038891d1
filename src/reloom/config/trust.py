"""Which code stored settings may run. They may come from anyone, and gin imports and calls whatever they name.

Reloom's and Trax's own models, optimizers and schedules may always run. Other code may if the command names it, or if
this user has trained that very code here, which leaves a mark in the user's cache.
"""

import contextlib
import dataclasses
import hashlib
import importlib.machinery
import importlib.util
from pathlib import Path

from reloom.config import session
from reloom.config.session import OWN_PACKAGES
from reloom.config.statements import Binding, Config, Import, Reference, references
from reloom.errors import UserError
from reloom.resources import user_cache

_MODEL_CODE = ("reloom.layers.", "reloom.models.", "reloom.config.", "trax.layers.", "trax.models.")
_TRAINING_CODE = ("reloom.optimizers.", "trax.optimizers.", "trax.supervised.lr_schedules")
# Trax files these with its layers and models, but they read files or weights that the config names.
_READS_FILES = ("FromFile", "BERT", "Pretrained")
_REMEDY = "If you trust where it came from, add -trust_code."


def confined(config: Config, is_run: bool = False) -> Config:
    """A stored model's settings, if they are safe to build it with. Only a run's may be the user's own."""
    imports = _allowed_imports(config, Config(), is_run)
    with session.in_force(Config(imports)):
        config = config.where(lambda binding: not _sets_trainer(binding))
        _require_known_calls(config, set(), is_run)
    return Config(imports, config.bindings)


def confined_run(config: Config, named: Config) -> Config:
    """A saved run's settings, if they are safe to train with. `named` is the part that the command gave."""
    imports = _allowed_imports(config, named, is_run=True)
    with session.in_force(Config(imports)):
        saved = config.where(lambda binding: binding not in named.bindings)
        _require_known_calls(saved, set(map(_package, named.imports)) - set(OWN_PACKAGES), is_run=True)
    return Config(imports, config.bindings)


def require_trained_file(file: Path, what: str, naming: str) -> None:
    """For a file that stored settings would run. `naming` says how a command names it."""
    if not _mark(_described(file)).exists():
        raise UserError(
            f"{what} is in {file}, which you have not trained with here as it is now. "
            f"If you trust it, {naming} or add -trust_code."
        )


def remember(config: Config, file: Path | None = None) -> None:
    """Marks the code that this user is training with: that of the settings, and a reward's `file`."""
    calls = [call for binding in config.bindings for call in _calls(binding) if not _is_built_in(call, binding.where)]
    codes = [*(_code_of(statement)[0] for statement in config.imports), *map(repr, calls)]
    with contextlib.suppress(OSError):  # Without a mark the run still opens, with -trust_code.
        for code in codes + ([_described(file)] if file else []):
            _mark(code).parent.mkdir(parents=True, exist_ok=True)
            _mark(code).touch()


def _allowed_imports(config: Config, named: Config, is_run: bool) -> tuple[Import, ...]:
    allowed, packages = list(named.imports), set(map(_package, named.imports)) - set(OWN_PACKAGES)
    for statement in config.imports:
        if _package(statement) in packages:  # The command has said where it lies.
            allowed.append(dataclasses.replace(statement, folder=None))
            continue
        code, folder = _code_of(statement)
        if is_run and _mark(code).exists():
            allowed.append(dataclasses.replace(statement, folder=folder))
        elif _package(statement) not in OWN_PACKAGES:  # All of their models are registered already.
            cause = "which you have not trained here as it is now" if is_run else "which would run its code"
            raise UserError(f"{statement.where} imports {statement.module}, {cause}. {_REMEDY}")
    return tuple(allowed)


def _require_known_calls(config: Config, packages: set[str], is_run: bool) -> None:
    for binding in config.bindings:
        for call in _calls(binding):
            package = _target(call.name, binding.where).__module__.partition(".")[0]
            is_own = package in packages or (is_run and _mark(repr(call)).exists())
            if not (is_own or _is_built_in(call, binding.where)):
                raise UserError(f"{binding.where} would call {call}, which is not model code. {_REMEDY}")


def _calls(binding: Binding) -> list[Reference]:
    return [reference for reference in references(binding.value) if reference.sigil == "@"]


def _target(name: str, where: str) -> type:
    return session.registered(name.rpartition("/")[2], where).wrapped


def _is_built_in(call: Reference, where: str) -> bool:
    target = _target(call.name, where)
    is_reader = any(word in target.__name__ for word in _READS_FILES)
    return target.__module__.startswith((*_MODEL_CODE, *_TRAINING_CODE)) and not is_reader


def _sets_trainer(binding: Binding) -> bool:
    """Such a setting is never read when a model is only built."""
    module = _target(binding.selector, binding.where).__module__
    return module.startswith((*_TRAINING_CODE, "trax.data.", "trax.supervised."))


def _package(statement: Import) -> str:
    return statement.module.partition(".")[0]


def _code_of(statement: Import) -> tuple[str, Path | None]:
    """What importing would run, by path and content, and the folder that it would come from. Nothing is imported."""
    name, found = _package(statement), None
    if name not in OWN_PACKAGES:
        importlib.invalidate_caches()
        with contextlib.suppress(ValueError):  # A module that was made in memory has no spec.
            found = importlib.util.find_spec(name)
        found = found or importlib.machinery.PathFinder.find_spec(name, session.module_folders(statement))
    if found is None:
        return statement.module, None
    places = [Path(place).resolve() for place in found.submodule_search_locations or [found.origin or name]]
    files = [file for place in places for file in sorted(place.rglob("*.py")) or [place] if file.is_file()]
    return "\n".join([statement.module, *map(_described, files)]), places[0].parent


def _described(file: Path) -> str:
    return f"{file.parent.resolve() / file.name} {hashlib.sha256(file.read_bytes()).hexdigest()}"


def _mark(code: str) -> Path:
    return user_cache() / "trained" / hashlib.sha256(code.encode(errors="surrogateescape")).hexdigest()
