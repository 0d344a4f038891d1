"""Imports Trax 1.4.1 quickly and quietly, and mends what today's JAX broke in it.

Import Trax through this module. Each repair has its reason here and a test in tests/test_compat.py.
"""

import contextlib
import gc
import importlib
import inspect
import io
import logging
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from reloom.environment import quieten_libraries

# Trax and TensorFlow import these at once, and a language model never calls them. Keras is a third of the wait.
_DEFERRED = (
    "keras.src.optimizers",
    "matplotlib",
    "matplotlib.pyplot",
    "tensorflow_datasets",
    "tensorflow_text",
    "trax.data.tokenizer",
    "trax.trax2keras",
)
_SHAPE_CHECKS = "trax.layers.assert_shape"


class _Deferred(types.ModuleType):
    """Stands in for a module, and imports it when something first needs it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def _deferring_unused_libraries() -> Iterator[None]:
    absent = [name for name in _DEFERRED if name.partition(".")[0] not in sys.modules]
    stand_ins: dict[str, Any] = {name: _Deferred(name) for name in absent}
    if plotting := stand_ins.get("matplotlib"):
        plotting.pyplot = stand_ins["matplotlib.pyplot"]
        plotting.use = lambda backend: None  # Trax would switch the whole process to a windowless backend.
    if bridge := stand_ins.get("trax.trax2keras"):
        bridge.AsKeras = None  # `_offer_deferred_names` takes it back.
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]


def _offer_deferred_names(trax: Any) -> None:
    def find(name: str) -> Any:
        if name not in ("AsKeras", "trax2keras"):
            raise AttributeError(f"module 'trax' has no attribute {name!r}")
        bridge = importlib.import_module("trax.trax2keras")
        return bridge.AsKeras if name == "AsKeras" else bridge

    if trax.AsKeras is None:
        del trax.AsKeras
        trax.__getattr__ = find
        trax.data.tokenizer = trax.data.text_encoder.tokenizer


@contextlib.contextmanager
def _sparing_the_collector() -> Iterator[None]:
    """These imports make half a million lasting objects, which each full collection would walk again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


# `assert_shape` reads the source of every frame on the stack, for each layer, to learn one line number.
_CHEAP_INSPECT = types.SimpleNamespace(
    stack=lambda: [(sys._getframe(1),), (sys._getframe(2),)],
    getframeinfo=lambda frame: types.SimpleNamespace(filename=frame.f_code.co_filename, lineno=frame.f_lineno),
    isclass=inspect.isclass,
)


@contextlib.contextmanager
def _cheap_shape_checks() -> Iterator[None]:
    thorough = inspect.stack

    def stack(context: int = 1) -> Any:
        caller = sys._getframe(1)
        if caller.f_globals["__name__"] != _SHAPE_CHECKS:
            return thorough(context)[1:]
        caller.f_globals["inspect"] = _CHEAP_INSPECT
        return [(caller,), (caller.f_back,)]

    inspect.stack = stack
    try:
        yield
    finally:
        inspect.stack = thorough


def _mend_backend(backend: dict[str, Any]) -> None:
    import jax

    def cond(pred: Any, *args: Any, **named: Any) -> Any:
        """Trax still gives each branch its own operand."""
        if len(args) == 4 and not callable(args[0]):
            named = dict(zip(("true_operand", "true_fun", "false_operand", "false_fun"), args, strict=True))
        if "true_operand" not in named:
            return jax.lax.cond(pred, *args, **named)
        return jax.lax.cond(
            pred, lambda: named["true_fun"](named["true_operand"]), lambda: named["false_fun"](named["false_operand"])
        )

    def stop_gradient(tree: Any) -> Any:
        """Trax passes Python integers through this and then uses them as shapes."""
        return jax.tree.map(lambda leaf: leaf if isinstance(leaf, int) else jax.lax.stop_gradient(leaf), tree)

    backend.update(cond=cond, stop_gradient=stop_gradient)


def _mend_resuming(fastmath: Any) -> None:
    """A stock `Loop` resumes through `array in [None, ()]`, which arrays now refuse."""
    original = fastmath.tree_unflatten

    class Placeholders(list):
        def __contains__(self, tree: object) -> bool:
            return not hasattr(tree, "shape") and any(type(tree) is type(item) and tree == item for item in self)

    def tree_unflatten(flat: Any, tree: Any, copy_from_tree: Any = None) -> Any:
        return original(flat, tree, None if copy_from_tree is None else Placeholders(copy_from_tree))

    fastmath.tree_unflatten = tree_unflatten


def _import_trax() -> Any:
    quieten_libraries()
    import jax

    with warnings.catch_warnings(), _sparing_the_collector(), _deferring_unused_libraries(), _cheap_shape_checks():
        warnings.simplefilter("ignore")
        import tensorflow

        with contextlib.suppress(RuntimeError):  # The caller has already put TensorFlow to work.
            tensorflow.config.set_visible_devices([], "GPU")  # The accelerators' memory belongs to JAX.
        with contextlib.redirect_stderr(io.StringIO()):
            importlib.import_module("gym")  # Trax needs it, and it prints a banner.
        import trax
    _offer_deferred_names(trax)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    vars(jax)["host_count"] = jax.process_count  # `Loop` calls it by the deprecated name.
    _mend_backend(importlib.import_module("trax.fastmath.jax").JAX_BACKEND)
    _mend_resuming(trax.fastmath)
    return trax


trax = _import_trax()
tl = trax.layers
