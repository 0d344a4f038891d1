"""Says what to lower when a step does not fit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from reloom.errors import UserError
from reloom.training.trainer import Trainer

_REMEDY = (
    "Lower -batch_size, or in a new run -max_length; or keep the batch and raise run.accumulate; or, on several "
    "devices, set mesh.fsdp = -1; or, if the model is reversible, set run.activation_megabytes = 0, and if not, set "
    "recompute.mixer and recompute.mlp to 'all', or to 'disk'."
)
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def step_bytes(trainer: Trainer) -> int:
    """What one device holds during a step. The new state takes the old one's place, and a TPU pads its arrays."""
    analysis = trainer.compiled.memory_analysis()
    arguments, code = (analysis.argument_size_in_bytes, analysis.generated_code_size_in_bytes) if analysis else (0, 0)
    return max(trainer.state_bytes(), arguments) + trainer.temporary_bytes() + code


def require_room(trainer: Trainer) -> None:
    """Compiles the step. On a CPU, the system would kill a process that is too large without a word."""
    needed = step_bytes(trainer) * jax.local_device_count()
    total = _memory_bytes()
    if jax.default_backend() == "cpu" and needed > total:
        raise UserError(
            f"out of memory: a step needs {needed / 1e9:,.1f} GB, and this machine has {total / 1e9:,.1f}. {_REMEDY}"
        )
    if trainer.step.swap:
        trainer.step.swap.require_room()


def _memory_bytes() -> int:
    """In a container, psutil reports the memory of the machine around it."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(path.read_text()))
    return min(limits) + psutil.swap_memory().total


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        cause = str(error).partition("\n")[0]
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in cause and "Out of memory" not in cause:
            raise
        raise UserError(f"out of memory ({cause}). {_REMEDY}") from None
