"""Imports Trax without TensorFlow, Gym or Matplotlib, which it asks for at once and a language model never calls.

Trax's modules get an `import` statement of their own, which gives stand-ins for those libraries. A stand-in imports
the real library when it is first used, so the whole of Trax still works, and no other code ever meets one.
"""

import builtins
import collections
import functools
import gc
import importlib
import inspect
import sys
import types
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from reloom.environment import load_tensorflow, quieten_libraries

_SLOW_LIBRARIES = ("matplotlib", "tensorflow", "tensorflow_datasets", "tensorflow_text")
# Trax's own modules that are slow to import. The tokenizer walks the whole of Unicode.
_SLOW_MODULES = ("trax.data.tokenizer", "trax.jaxboard", "trax.rl.serialization_utils")

# `assert_shape` reads the source of every frame on the stack, for each layer, to learn one line number.
CHEAP_INSPECT = types.SimpleNamespace(
    stack=lambda: [(sys._getframe(1),), (sys._getframe(2),)],
    getframeinfo=lambda frame: types.SimpleNamespace(filename=frame.f_code.co_filename, lineno=frame.f_lineno),
    isclass=inspect.isclass,
)


def import_trax() -> Any:
    if "trax" in sys.modules:  # The caller has imported it, and TensorFlow with it.
        load_tensorflow()
        return importlib.import_module("trax")
    quieten_libraries()
    sys.meta_path.insert(0, _Finder())
    was_collecting = gc.isenabled()
    gc.disable()  # JAX and Trax make many lasting objects, which each full collection would walk again.
    try:
        with warnings.catch_warnings(action="ignore"):
            trax: Any = importlib.import_module("trax")
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()
    del trax.AsKeras
    trax.__getattr__ = _missing_attribute
    trax.data.tokenizer = trax.data.text_encoder.tokenizer
    return trax


def _missing_attribute(name: str) -> Any:
    if name == "AsKeras":
        return _load("trax.trax2keras").AsKeras
    if name in ("jaxboard", "rl", "trax2keras"):
        return _load(f"trax.{name}")
    raise AttributeError(f"module 'trax' has no attribute {name!r}")


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] == "trax" else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": functools.partial(_import, module.__name__)}
        super().exec_module(module)


def _import(
    importer: str, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> Any:
    """An import statement in the module `importer`."""
    match importer, name:
        case "trax", "trax.trax2keras":
            return _StandIn(name, AsKeras=None)  # `_missing_attribute` gives it.
        case "trax.layers.assert_shape", "inspect":
            return CHEAP_INSPECT
        case "trax.shapes" | "trax.layers.core", "tensorflow":
            return _TensorFlowTypes(name)
        case "trax.supervised.training", "tensorflow":
            return _StandIn(name, random=types.SimpleNamespace(set_seed=_seed_tensorflow))
        case "trax.fastmath.ops", "trax.fastmath.tf":
            return _StandIn(name, TF_BACKEND=_TensorFlowBackend())
        case "trax.fastmath.numpy", "scipy.special":
            return _StandIn(name, logsumexp=lambda *args, **named: _load(name).logsumexp(*args, **named))
        case _, "matplotlib":  # `use` would switch the whole process to a windowless backend.
            return _StandIn(name, use=lambda backend: None)
    if not fromlist and name.partition(".")[0] in _SLOW_LIBRARIES:
        return _outermost(_StandIn(name))
    if fromlist and (member := f"{name}.{fromlist[0]}") in _SLOW_MODULES:
        return _StandIn(name, **{fromlist[0]: _StandIn(member)})
    return builtins.__import__(name, globals, locals, fromlist, level)


class _StandIn(types.ModuleType):
    """It has the `known` attributes at once, and imports the module of its name for any other."""

    def __init__(self, name: str, **known: Any) -> None:
        super().__init__(name)
        vars(self).update(known)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(_load(self.__name__), name)


def _load(name: str) -> Any:
    if name.startswith(("tensorflow", "trax.")):
        load_tensorflow()
    return importlib.import_module(name)


def _outermost(module: _StandIn) -> _StandIn:
    """`import a.b.c` gives `a`."""
    parent, _, child = module.__name__.rpartition(".")
    return _outermost(_StandIn(parent, **{child: module})) if parent else module


class _TensorFlowTypes(_StandIn):
    """For `isinstance`: nothing is of TensorFlow's types until TensorFlow has been imported."""

    def __getattr__(self, name: str) -> Any:
        if name in ("DType", "TensorShape"):
            return getattr(sys.modules.get("tensorflow"), name, ())
        return super().__getattr__(name)


def _seed_tensorflow(seed: int) -> None:
    """A pipeline that needs the seed has imported TensorFlow by now, to give its task a first batch."""
    if "tensorflow" in sys.modules:
        load_tensorflow().random.set_seed(seed)


class _TensorFlowBackend(collections.UserDict):
    def __init__(self) -> None:
        pass

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return _load("trax.fastmath.tf").TF_BACKEND
