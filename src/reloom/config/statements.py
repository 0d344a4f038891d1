"""Gin files as plain data. Reading one imports nothing and calls nothing, so it is quick and safe."""

import dataclasses
import io
import logging
import sys
import tokenize
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from reloom import resources
from reloom.errors import UserError

logger = logging.getLogger(__name__)

# Who chose a value. A run of an earlier release did not say, so its values are only known to be 'saved'.
Chooser = Literal["user", "preset", "source", "default", "saved"]
_NOT_THE_MODEL = ("run", "data", "tokenizer", "mesh", "recompute", "DPO", "KTO", "GRPO", "Distill")


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@name`, `@name()` or `%name`."""

    name: str
    sigil: str = "@"
    is_call: bool = False

    def __repr__(self) -> str:
        return f"{self.sigil}{self.name}{'()' * self.is_call}"


@dataclasses.dataclass(frozen=True)
class Binding:
    selector: str
    parameter: str
    value: Any
    where: str
    scope: str = ""
    origin: Chooser = "user"
    via: str | None = None  # The preset, or the default config, that it came through.

    @property
    def key(self) -> str:
        return f"{self.scope}/" * bool(self.scope) + f"{self.selector.removeprefix('reloom.')}.{self.parameter}"

    def __str__(self) -> str:
        return f"{self.key} = {self.value!r}"


@dataclasses.dataclass(frozen=True)
class Import:
    module: str
    where: str
    folder: Path | None = None  # Of the gin file, where the module may lie.


@dataclasses.dataclass(frozen=True)
class Config:
    """Statements in order: of two bindings for one key, the last wins. A macro is a binding with no parameter."""

    imports: tuple[Import, ...] = ()
    bindings: tuple[Binding, ...] = ()

    def __add__(self, later: "Config") -> "Config":
        return Config(self.imports + later.imports, self.bindings + later.bindings)

    def find(self, key: str) -> Binding | None:
        return next((binding for binding in reversed(self.bindings) if binding.key == key), None)

    def values_of(self, selector: str) -> dict[str, Any]:
        return {b.parameter: b.value for b in self.bindings if b.key == f"{selector}.{b.parameter}"}

    def where(self, keep: Callable[[Binding], bool]) -> "Config":
        return dataclasses.replace(self, bindings=tuple(filter(keep, self.bindings)))

    def by_key(self) -> dict[str, Any]:
        return {binding.key: binding.value for binding in self.bindings}

    def last_of_each(self) -> "Config":
        """Without the bindings that a later one overrides."""
        return Config(self.imports, tuple({binding.key: binding for binding in self.bindings}.values()))

    def through(self, name: str, origin: Chooser) -> "Config":
        """As given by the preset, or the default config, of that name. A preset stands for all that it includes."""
        stamped = (
            b if b.via and origin != "preset" else dataclasses.replace(b, origin=origin, via=name)
            for b in self.bindings
        )
        return Config(self.imports, tuple(stamped))

    def model_part(self) -> "Config":
        """What describes the model. It names no data, so it may leave this machine."""
        run = self.values_of("run")
        others = {str(run.get(name)).lstrip("@").rpartition("/")[2] for name in ("optimizer", "schedule")}
        others.update(_NOT_THE_MODEL)
        return self.where(
            lambda b: b.key in ("run.model", "data.max_length") or b.selector.removeprefix("reloom.") not in others
        )

    def without(self, selector: str) -> "Config":
        return self.where(lambda binding: binding.key != f"{selector}.{binding.parameter}")

    def text(self) -> str:
        """As a gin file, with one group for each function or class."""
        groups = {"": sorted({f"import {statement.module}" for statement in self.imports})}
        for key, value in self.by_key().items():
            groups.setdefault(key.rpartition(".")[0], []).append(f"{key} = {value!r}")
        return "\n\n".join("\n".join(sorted(lines)) for lines in groups.values() if lines) + "\n"


def bound(values: dict[str, Any], where: str, origin: Chooser = "user") -> Config:
    """A config from keys such as 'run.steps' and their values."""
    splits = ((key.rpartition("."), value) for key, value in values.items())
    return Config(
        bindings=tuple(Binding(selector, name, value, where, origin=origin) for (selector, _, name), value in splits)
    )


class Change(NamedTuple):
    was: Any
    now: Any

    def __str__(self) -> str:
        return f"was {self.was!r}, is now {self.now!r}"


def diff(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Change]:
    """The settings that both have, with other values. A tuple equals the list of its items."""

    def plain(value: Any) -> Any:
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    return {key: Change(old[key], now) for key, now in new.items() if key in old and plain(old[key]) != plain(now)}


def map_references(value: Any, change: Callable[[Reference], Any]) -> Any:
    if isinstance(value, Reference):
        return change(value)
    if isinstance(value, dict):
        return {map_references(key, change): map_references(item, change) for key, item in value.items()}
    return type(value)(map_references(item, change) for item in value) if isinstance(value, list | tuple) else value


def references(value: Any) -> list[Reference]:
    found: list[Reference] = []
    map_references(value, found.append)
    return found


class _Inert:
    """Gin's `ParserDelegate`, which here looks nothing up."""

    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        return Reference(name, is_call=evaluate)

    def macro(self, name: str) -> Reference:
        return Reference(name, "%")


def _statements(text: str, name: str) -> Iterator[Any]:
    from gin import config_parser  # Commands that only read data do without it.

    try:
        yield from config_parser.ConfigParser(io.StringIO(text, newline=None), _Inert())
    except (SyntaxError, tokenize.TokenError, ValueError, TypeError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        place = f"{name}, line {line}" if line and "\n" in text else name
        cause = str(error.args[0]).splitlines()[0]
        if cause.startswith("malformed node"):  # Python's wording shows an address in memory.
            cause = "the value is not a Python literal, such as 0.5, 'text', True or None"
        raise UserError(
            f"{place}: gin cannot read this ({cause}). A binding is NAME.PARAMETER = VALUE, "
            "with text in quotes and an @ before the name of a model or function."
        ) from None


def _overflows(value: Any) -> bool:
    """Python reads 1e999 as infinity, which gin cannot write back."""
    if isinstance(value, dict | list | tuple):
        return any(map(_overflows, value.items() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > sys.float_info.max


def parse(text: str, name: str, including: tuple[Path, ...] = (), may_include: bool = True) -> Config:
    """`including` is the chain of files that led to `text`, its own file last."""
    from gin import config_parser

    config, folder = Config(), including[-1].parent if including else None
    for statement in _statements(text, name):
        where = f"{name}, line {statement.location.line_num}" if "\n" in text else name
        if isinstance(statement, config_parser.BindingStatement):
            scope, selector, parameter, value, _ = statement
            if _overflows(value):
                name_of = ".".join(filter(None, [selector, parameter]))
                raise UserError(f"{where}: a number in {name_of} is too large to compute with. Give a smaller one.")
            config += Config(bindings=(Binding(selector, parameter, value, where, scope),))
        elif isinstance(statement, config_parser.ImportStatement):
            config += Config(imports=(Import(statement.module, where, folder),))
        elif isinstance(statement, config_parser.IncludeStatement):
            if not may_include:
                raise UserError(f"{where}: a saved config stands alone. Write the included bindings into it.")
            config += read(statement.filename, including)
    return config


def parse_saved(text: str) -> Config:
    """The gin text that a run or a bundle holds."""
    return expand_macros(parse(text.rstrip() + "\n", "the saved config.gin", may_include=False))


def read(file_or_preset: str | Path, including: tuple[Path, ...] = ()) -> Config:
    path = _locate(str(file_or_preset), including)
    try:
        content = path.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    config, found = parse(text.rstrip() + "\n", str(path), (*including, path.resolve())), path.resolve()
    if not found.is_relative_to(resources.PRESETS):
        return config
    return config.through(found.relative_to(resources.PRESETS).with_suffix("").as_posix(), "preset")


def preset_names() -> list[str]:
    return sorted(path.stem for path in resources.PRESETS.glob("*.gin"))


def _locate(name: str, including: tuple[Path, ...]) -> Path:
    beside = [including[-1].parent / name] if including else []
    preset = resources.PRESETS / f"{name.removeprefix('configs/').removesuffix('.gin')}.gin"
    for path in (*beside, Path(name).expanduser(), preset):
        if path.is_file() and path.resolve() not in including:
            return path
    owner = f", which {including[-1]} includes," if including else ""
    raise UserError(
        f"the config {name}{owner} is not a file or a preset, or includes itself. "
        f"The presets are {', '.join(preset_names())}."
    )


def expand_macros(config: Config) -> Config:
    """Writes each macro's last value wherever it is used. Other `%names` may be gin constants, and stay."""
    macros = {b.key.removesuffix("."): b for b in config.bindings if not b.parameter}
    used: list[str] = []

    def expand(value: Any, chain: tuple[str, ...] = ()) -> Any:
        def substitute(reference: Reference) -> Any:
            if reference.sigil != "%" or reference.name not in macros:
                return reference
            if reference.name in chain:
                raise UserError(
                    f"{macros[reference.name].where}: %{reference.name} is defined by itself. Give it a value."
                )
            used.append(reference.name)
            return expand(macros[reference.name].value, (*chain, reference.name))

        return map_references(value, substitute)

    def expanded(binding: Binding) -> Binding:
        """Whoever gives a macro its value has chosen the settings that use it."""
        start, value = len(used), expand(binding.value)
        own = next((macros[name] for name in used[start:] if macros[name].via is None), binding)
        return dataclasses.replace(binding, value=value, origin=own.origin, via=own.via)

    bindings = tuple(expanded(binding) for binding in config.bindings if binding.parameter)
    for name in sorted(macros.keys() - {*used}):
        logger.warning(
            f"{macros[name].where}: nothing uses the macro {name}. Settings have two parts, as in run.steps."
        )
    return Config(config.imports, bindings)
