"""Imports Trax in two stages, where `trax/__init__.py` would import all of it and TensorFlow at once.

The package stays out of `sys.modules` until the second stage. So a plain `import trax` still gives the whole of Trax,
with all its gin names, and Python's import lock keeps threads in order.
"""

import builtins
import contextlib
import importlib
import importlib.util
import io
import sys
import types
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

import gin

from reloom.compat.deferred import sparing_the_collector
from reloom.compat.tensorflow_import import load_tensorflow
from reloom.compat.trax_stand_ins import stand_in
from reloom.environment import quieten_libraries

# The parts that need no TensorFlow, by their names in the package, each after those that it imports.
_CORE = {
    "shapes": "trax.shapes",
    "fastmath": "trax.fastmath",
    "layers": "trax.layers",
    "optimizers": "trax.optimizers",
    "lr": "trax.supervised.lr_schedules",
}
_SCOPE = "importing_trax"
_package: Any = types.ModuleType("trax")


def load_core_of_trax() -> Any:
    if "trax" in sys.modules:  # The caller has imported it already.
        load_tensorflow()
        return importlib.import_module("trax")
    quieten_libraries()
    spec = importlib.util.find_spec("trax")
    assert spec and spec.submodule_search_locations
    (folder,) = spec.submodule_search_locations
    vars(_package).update(__path__=[folder], __file__=spec.origin, __getattr__=_missing_attribute)
    sys.meta_path.insert(0, _Finder())
    with warnings.catch_warnings(action="ignore"), sparing_the_collector():
        for attribute, name in _CORE.items():
            spec = _Finder().find_spec(name, ["/".join([folder, *name.split(".")[1:-1]])])
            assert spec and spec.loader
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            setattr(_package, attribute, module)
            spec.loader.exec_module(module)
    return _package


def load_rest_of_trax() -> None:
    """Trax's models, data pipeline and trainers, with their gin names. They bring in TensorFlow."""
    importlib.import_module("trax")


def _import_rest() -> None:
    load_tensorflow()
    with warnings.catch_warnings(action="ignore"), sparing_the_collector(), _apart_from_the_caller():
        with contextlib.redirect_stderr(io.StringIO()):
            importlib.import_module("gym")  # Trax needs it, and it prints a banner.
        for name in ("data", "models", "supervised"):
            importlib.import_module(f"trax.{name}")
    vars(_package.data).setdefault("tokenizer", _package.data.text_encoder.tokenizer)


@contextlib.contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """The second stage may come at any moment: with gin locked, another backend in use, or a model half built.

    Trax calls some configurables as it is imported, and gin has no public way to forget that they were called.
    """
    operative = gin.config._OPERATIVE_CONFIG
    with gin.unlock_config(), gin.config_scope([_SCOPE]), _package.fastmath.use_backend("jax"):
        yield
    for key in [key for key in list(operative) if key[0] == _SCOPE]:
        del operative[key]


def _missing_attribute(name: str) -> Any:
    if name in ("AsKeras", "trax2keras"):  # Only they need Keras.
        bridge = importlib.import_module("trax.trax2keras")
        return bridge.AsKeras if name == "AsKeras" else bridge
    if not name.startswith("_"):
        load_rest_of_trax()
    if name not in vars(_package):
        raise AttributeError(f"module 'trax' has no attribute {name!r}")
    return vars(_package)[name]


def _import_for_trax(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> Any:
    if not level and (substitute := stand_in((globals or {}).get("__name__", ""), name, fromlist)):
        return substitute
    if "trax" in sys.modules or name.partition(".")[0] != "trax":
        return builtins.__import__(name, globals, locals, fromlist, level)
    if name == "trax":
        return _package
    module = importlib.import_module(name)  # Unlike `__import__`, it leaves the outermost package alone.
    for item in fromlist or ():
        if item != "*" and not hasattr(module, item):
            importlib.import_module(f"{name}.{item}")
    return module if fromlist else _package


class _Loader(SourceFileLoader):
    """Gives Trax's modules an `import` statement of their own, so that no other code ever meets a stand-in."""

    def create_module(self, spec: ModuleSpec) -> Any:
        return _package if spec.name == "trax" else None

    def exec_module(self, module: types.ModuleType) -> None:
        if module is _package:
            _import_rest()
        else:
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_for_trax}
            super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] == "trax" else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec
