"""What Trax's modules get in place of the slow libraries that they import at once and a language model never calls."""

import collections
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Sequence
from typing import Any

from reloom.compat.deferred import Deferred
from reloom.compat.tensorflow_import import load_tensorflow

_DEFERRED = ("matplotlib", "tensorflow", "tensorflow_datasets", "tensorflow_text")

# `assert_shape` reads the source of every frame on the stack, for each layer, to learn one line number.
CHEAP_INSPECT = types.SimpleNamespace(
    stack=lambda: [(sys._getframe(1),), (sys._getframe(2),)],
    getframeinfo=lambda frame: types.SimpleNamespace(filename=frame.f_code.co_filename, lineno=frame.f_lineno),
    isclass=inspect.isclass,
)


def stand_in(importer: str, name: str, fromlist: Sequence[str]) -> Any:
    """The result of an import statement in the module `importer`, or None where it should take its course."""
    if importer == "trax.layers.assert_shape" and name == "inspect":
        return CHEAP_INSPECT
    if importer in ("trax.shapes", "trax.layers.core") and name == "tensorflow":
        return _TensorFlowTypes(name, _load)
    if importer == "trax.fastmath.ops" and name == "trax.fastmath.tf":
        return Deferred(name, _load, TF_BACKEND=_TensorFlowBackend())
    if importer == "trax.fastmath.numpy" and name == "scipy.special":
        return Deferred(name, _load, logsumexp=lambda *args, **named: _load(name).logsumexp(*args, **named))
    if importer == "trax.data.text_encoder" and name == "trax.data":  # Its tokenizer walks the whole of Unicode.
        return Deferred(name, _load, tokenizer=Deferred("trax.data.tokenizer", _load))
    if name == "matplotlib":  # `use` would switch the whole process to a windowless backend.
        return Deferred(name, _load, use=lambda backend: None)
    if name.partition(".")[0] in _DEFERRED and not fromlist:
        return _outermost(Deferred(name, _load))
    return None


def _load(name: str) -> Any:
    if name.startswith(("tensorflow", "trax.")):
        load_tensorflow()
    return importlib.import_module(name)


def _outermost(module: Deferred) -> Deferred:
    """`import a.b.c` gives `a`."""
    parent, _, child = module.__name__.rpartition(".")
    return _outermost(Deferred(parent, _load, **{child: module})) if parent else module


class _TensorFlowTypes(Deferred):
    """For `isinstance`: nothing is of TensorFlow's types until TensorFlow has been imported."""

    def __getattr__(self, name: str) -> Any:
        if name in ("DType", "TensorShape"):
            return getattr(sys.modules.get("tensorflow"), name, ())
        return super().__getattr__(name)


class _TensorFlowBackend(collections.UserDict):
    def __init__(self) -> None:
        pass

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        importlib.import_module("trax")  # First, since the rest of Trax uses a backend as it is imported.
        return _load("trax.fastmath.tf").TF_BACKEND
