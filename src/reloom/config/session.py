"""Puts a config in force in gin for a while, and says what was used. The caller's own gin state is left as it was."""

import contextlib
import dataclasses
import importlib
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin

from reloom import errors
from reloom.compat import gin_state
from reloom.config import statements
from reloom.config.registry import parameters
from reloom.config.settings import suggestion
from reloom.config.statements import Binding, Config, Import, references
from reloom.errors import ReloomError, UserError

OWN_PACKAGES = ("reloom", "trax")
# With brackets, gin would call these before they have their sizes.
_CALLED_BY_RELOOM = ("run.model", "run.optimizer", "run.schedule", "Decoder.blocks")
_REGISTER_NAMES = ("reloom.models", "reloom.optimizers")  # Imported as if every gin file asked for them.
_LOCK = threading.RLock()  # Gin has one set of bindings for the whole process.


@contextlib.contextmanager
def in_force(config: Config) -> Iterator[None]:
    _register_names()
    with _LOCK, gin_state.set_aside():
        try:
            with gin.unlock_config():
                for statement in config.imports:
                    _import(statement)
                for binding in config.bindings:
                    _bind(binding)
            yield
        except ReloomError as error:  # Gin appends the whole chain of calls to the message.
            kind = next(kind for kind in type(error).__mro__ if kind is getattr(errors, kind.__name__, None))
            raise kind(str(error).partition("\n  In call to configurable")[0]) from error


def _register_names() -> None:
    for module in _REGISTER_NAMES:
        importlib.import_module(module)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def module_folders(statement: Import) -> list[str]:
    """Where a user's module is looked for, after Python's own path."""
    if statement.module.partition(".")[0] in OWN_PACKAGES:
        return []
    return [str(folder) for folder in (statement.folder, Path.cwd()) if folder]


def _import(statement: Import) -> None:
    if statement.module.startswith("__gin__"):
        raise UserError(f"{statement.where}: dynamic registration is not supported. Use @gin.configurable instead.")
    sys.path.extend(folder for folder in module_folders(statement) if folder not in sys.path)
    importlib.invalidate_caches()
    try:
        gin.parse_config(f"import {statement.module}")
    except ImportError as error:
        raise UserError(
            f"{statement.where}: cannot import {statement.module} ({_first_line(error)}). "
            "Put the module beside the gin file, in the working folder or on PYTHONPATH."
        ) from None
    except ReloomError:
        raise
    except Exception as error:  # Whatever the user's own module raises.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UserError(
            f"{statement.where}: importing {statement.module} failed: {type(error).__name__}: "
            f"{_first_line(error)}{place}. Fix the module."
        ) from error


def registered(selector: str, where: str) -> Any:
    """Gin's record of the function or class that `selector` names."""
    _register_names()
    matches = gin_state.matching(selector)
    if len(matches) > 1:
        raise UserError(f"{where}: {selector} is ambiguous. Write one of {', '.join(sorted(matches))}.")
    if not matches:
        known = [name.rpartition(".")[2] for name in gin_state.configurables()]
        raise UserError(
            f"{where}: gin knows nothing named {selector}. {suggestion(selector.rpartition('.')[2], known)}"
        )
    return matches.popitem()[1]


def _require_kind_of_default(binding: Binding, target: Any) -> None:
    """Otherwise 'False' would count as true, and '0.1' fail deep inside the step."""
    parameter = parameters(target.wrapped).get(binding.parameter)
    is_ours = target.selector.startswith("reloom.")
    if not parameter or not (is_ours or target.selector.startswith("trax.")):
        return
    if isinstance(parameter.default, int | float) and isinstance(binding.value, str):
        kind = "True or False" if isinstance(parameter.default, bool) else "a number"
        raise UserError(f"{binding.where}: {binding.key} takes {kind}, without quotes.")
    if is_ours and binding.value is None and parameter.annotation in (int, float, str):
        raise UserError(f"{binding.where}: {binding.key} cannot be None. Give it a value, or leave the line out.")


def _bind(binding: Binding) -> None:
    target = registered(binding.selector, binding.where)
    _require_kind_of_default(binding, target)
    for reference in references(binding.value):
        if reference.sigil == "@":
            registered(reference.name.rpartition("/")[2], binding.where)
            if reference.is_call and binding.key in _CALLED_BY_RELOOM:
                raise UserError(f"{binding.where}: {binding.key} takes @{reference.name}, without brackets.")
        elif not gin_state.is_constant(reference.name):
            raise UserError(f"{binding.where}: the macro {reference} has no value. Add a line {reference.name} = ...")
    try:
        gin.parse_config(
            f"{binding.scope}/" * bool(binding.scope) + f"{target.selector}.{binding.parameter} = {binding.value!r}"
        )
    except (ValueError, SyntaxError) as error:
        known = [f"{binding.selector}.{name}" for name in parameters(target.wrapped) if name != "self"]
        if f"{binding.selector}.{binding.parameter}" in known:
            raise UserError(f"{binding.where}: cannot set {binding}: {_first_line(error)}") from None
        raise UserError(
            f"{binding.where}: there is no setting {binding.key}. {suggestion(binding.key, known)}"
        ) from None


def bound_value(selector: str, parameter: str) -> Any:
    return gin.get_bindings(selector).get(parameter)


def full_key(binding: Binding) -> str:
    """The binding's key as `in_use` spells it."""
    return _key(binding.scope, registered(binding.selector, binding.where).selector, binding.parameter)


def _key(scope: str, selector: str, parameter: str) -> str:
    return f"{scope}/" * bool(scope) + f"{selector.removeprefix('reloom.')}.{parameter}"


def keys_in_use() -> set[str]:
    return set(_values_in_use())


def _values_in_use() -> dict[str, str]:
    return {
        _key(scope, selector, parameter): _spelt(value)
        for scope, selector, parameter, value in gin_state.operative_values()
        if not selector.startswith("gin.")
    }


def in_use(config: Config) -> Config:
    """Every setting that something has read since `config` came into force, defaults included."""
    given = {full_key(binding): binding for binding in config.bindings}
    read = statements.parse_saved("".join(f"{key} = {value}\n" for key, value in _values_in_use().items()))

    def with_origin(binding: Binding) -> Binding:
        if (first := given.get(binding.key)) is None:
            return dataclasses.replace(binding, where="the defaults", origin="default")
        return dataclasses.replace(binding, where=first.where, origin=first.origin, via=first.via)

    return Config(config.imports, tuple(map(with_origin, read.bindings)))


def _spelt(value: Any) -> str:
    """Spells references in full, so that `@Adam` and `@trax.optimizers.Adam` compare equal."""
    if isinstance(value, gin.config.ConfigurableReference) and not value.configurable.selector.startswith("gin."):
        name = "/".join([*value.scopes, value.configurable.selector.removeprefix("reloom.")])
        return f"@{name}{'()' * value.evaluate}"
    if isinstance(value, list) and value:
        return f"[{', '.join(map(_spelt, value))}]"
    return repr(value)
