"""Lets the runs of a test process share their compiled steps and evaluations.

Most runs train the same few tiny models, and JAX's own cache is consulted only after tracing and lowering, which take
half of such a run. A program is shared only if everything that it is traced from is equal: the objects, value by value,
and the globals and classes of Reloom's numerical code, which a test may have patched.
"""

import functools
import re
import sys
import types
from collections.abc import Mapping

import jax
import numpy as np
import orbax.checkpoint as ocp

from reloom.evaluation.loss import Evaluator
from reloom.training.trainer import Trainer

TRACED = r"reloom\.(kernels|layers|models|optimizers|parallel\.(sharding|gathering)|training\.(step|objectives))\b"
BOOKKEEPING = {"_caller", "_jit_cache", "_rng", "_rng_seed_int"}  # Of a Trax layer. Reloom passes its own seeds.
_programs, _seen = {}, {}


def share():
    compile_step, compile_evaluation = Trainer.compiled.func, Evaluator.compile

    def compiled(trainer):
        if trainer.step.swap:  # Its program calls back into this very object.
            return compile_step(trainer)
        return once(lambda: compile_step(trainer), trainer.step, trainer.mesh, trainer.abstract_arguments())

    def compile(evaluator, weights):
        if evaluator._compiled is None:
            settings = vars(evaluator) | {"_sequences": evaluator._sequences.length}
            shapes = jax.tree.map(lambda x: (x.shape, x.dtype, getattr(x, "sharding", None)), weights)
            evaluator._compiled = once(
                lambda: compile_evaluation(evaluator, weights) or evaluator._compiled,
                settings,
                shapes,
                evaluator._sums.__func__,
            )

    Trainer.compiled.func, Evaluator.compile = compiled, compile
    # Orbax cuts a copied array into a slice for each device, and compiles each cut. The embeddings still test that.
    ocp.type_handlers.get_type_handler(jax.Array)._min_slice_bytes_for_replica_parallel = 4096


def once(make, *inputs):
    key = by_value([inputs, jax.config.values], {}), state_of_the_code()
    if key not in _programs:
        _programs[key] = make()
    return _programs[key]


def by_value(x, visited):
    """A hashable form, which is equal only for objects that hold the same values."""
    walk = functools.partial(by_value, visited=visited)
    if isinstance(x, Mapping):
        return type(x), *((walk(key), walk(value)) for key, value in x.items())
    if isinstance(x, list | tuple):
        return type(x), *map(walk, x)
    if isinstance(x, jax.core.Tracer):  # Trax keeps the weights that a layer was last traced with.
        return x.shape, x.dtype
    if isinstance(x, np.ndarray | jax.Array):
        return x.shape, x.dtype, np.asarray(x).tobytes()
    if isinstance(x, functools.partial):
        return walk((x.func, x.args, x.keywords))
    if isinstance(x, types.MethodType):
        return walk((x.__func__, x.__self__))
    is_closure = isinstance(x, types.FunctionType) and "<locals>" in x.__qualname__
    is_ours = type(x).__module__.startswith(("reloom.", "trax.")) and hasattr(x, "__dict__")
    if not is_closure and not is_ours:
        return (type(x), x) if type(x).__hash__ else identity(x)
    if id(x) in visited:
        return "visited", visited[id(x)]
    visited[id(x)] = len(visited)
    if is_closure:
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return identity(x.__code__), walk((cells, x.__defaults__, x.__kwdefaults__))
    return type(x), walk({name: value for name, value in vars(x).items() if name not in BOOKKEEPING})


def state_of_the_code():
    traced = [module for name, module in sys.modules.copy().items() if name[:7] == "reloom." and re.match(TRACED, name)]
    values = [x for module in traced for x in members(module)]
    classes = dict.fromkeys(x for x in values if isinstance(x, type) and x.__module__.startswith("reloom."))
    values += [x for kind in classes for x in members(kind)]
    values += [x for value in values if isinstance(value, dict) for x in value.values()]
    return tuple(map(identity, values))


def members(holder):
    return [x for name, x in vars(holder).copy().items() if not name.startswith("__") or name == "__call__"]


def identity(x):
    _seen[id(x)] = x  # Keeps the id from being used again.
    return id(x)
