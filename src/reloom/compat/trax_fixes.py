"""Fixes what today's JAX broke in Trax, and what stops it from running on two threads."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator
from typing import Any

from reloom.compat.trax_import import CHEAP_INSPECT


def fix_trax(trax: Any) -> None:
    import jax  # Not at the top, which runs before the libraries have been told to be quiet.

    vars(jax)["host_count"] = jax.process_count  # `Loop` calls it by the deprecated name.
    vars(sys.modules["trax.layers.assert_shape"])["inspect"] = CHEAP_INSPECT  # If the caller imported Trax first.
    _fix_backend(sys.modules["trax.fastmath.jax"].JAX_BACKEND)
    _fix_resuming(trax.fastmath)
    _choose_backends_by_thread(trax.fastmath)
    _allow_no_output_dir(trax.supervised.training)


def _fix_backend(backend: dict[str, Any]) -> None:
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


def _fix_resuming(fastmath: Any) -> None:
    """A stock `Loop` resumes through `array in [None, ()]`, which arrays now refuse."""
    original = fastmath.tree_unflatten

    class Placeholders(list):
        def __contains__(self, tree: object) -> bool:
            return not hasattr(tree, "shape") and any(type(tree) is type(item) and tree == item for item in self)

    def tree_unflatten(flat: Any, tree: Any, copy_from_tree: Any = None) -> Any:
        return original(flat, tree, None if copy_from_tree is None else Placeholders(copy_from_tree))

    fastmath.tree_unflatten = tree_unflatten


def _choose_backends_by_thread(fastmath: Any) -> None:
    """`use_backend` sets a global, so one run's learning rate would put another run's layers on NumPy."""
    ops, usual = fastmath.ops, fastmath.ops.backend
    chosen: contextvars.ContextVar[Any] = contextvars.ContextVar("trax_backend", default=None)

    @functools.wraps(usual)
    def backend(*args: Any, **named: Any) -> Any:
        return ops._backend_dict[chosen.get()] if chosen.get() else usual(*args, **named)

    @contextlib.contextmanager
    def use_backend(name: Any) -> Iterator[None]:
        token = chosen.set(ops.Backend(name))
        try:
            yield
        finally:
            chosen.reset(token)

    for module in (fastmath, ops):
        module.backend, module.use_backend = backend, use_backend


def _allow_no_output_dir(training: Any) -> None:
    """Reloom's Loop is given none, since Trax would reach it through TensorFlow and unpickle a file in it."""
    log = training._log
    training._log = lambda line, stdout=True: log(line, stdout and "because output_dir is None" not in line)
