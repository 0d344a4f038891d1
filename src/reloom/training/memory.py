"""Whether a step fits its devices' memory and, if it does not, which settings would."""

import logging
import shlex
from collections.abc import Iterator
from typing import Any

import jax

from reloom.compat.mosaic import MosaicError
from reloom.config.statements import bound
from reloom.environment import memory_bytes
from reloom.errors import RunError, UserError
from reloom.layers.rounding import bytes_of, held_shapes, quantized_bytes
from reloom.parallel.sharding import batch_shards, count_slices
from reloom.parallel.topology import Target
from reloom.training.plan import Plan, make_plan, mesh_for, why_not_quantizable
from reloom.training.resolving import spell_out
from reloom.training.trainer import step_bytes

logger = logging.getLogger(__name__)

MEMORY_REMEDY = (
    "Lower -batch_size, or in a new run -max_length; or keep the batch and raise run.accumulate; or, on several "
    "devices, set mesh.fsdp = -1; or, if the model is reversible, set run.activation_megabytes = 0, and if not, set "
    "recompute.mixer and recompute.mlp to 'all', or to 'disk'."
)
_POLICIES = ("recompute.mixer", "recompute.mlp")
_PORTABLE = "run.attention_kernel = 'portable'"
_STATE_WORTH_SPLITTING = 1 / 8  # Of a chip's memory.
_STATE_SHARE = 1 / 2  # The gradients and the activations need the rest.
_ACCUMULATE_STRIDE = 4  # Each try is a compilation, which takes minutes.


def require_room(plan: Plan, compiles: bool = True) -> None:
    """On the devices at hand, before anything is allocated. An accelerator refuses a step that is too large itself."""
    if jax.default_backend() == "cpu":
        count = jax.local_device_count()
        target = Target("this machine", list(plan.trainer.mesh.devices.flat), memory_bytes() // count)
        if compiles or plan.trainer.state_bytes() > target.memory_bytes:
            require_fit(plan, target, holder="each device" if count > 1 else "the memory")
    if plan.trainer.step.swap:
        plan.trainer.step.swap.require_room()


def require_fit(plan: Plan, target: Target, holder: str = "a chip") -> None:
    """Compiles the step. Any settings that the error says fit have been compiled too."""
    if not (shortfall := _shortfall(plan, target)):
        return
    room = f"the {target.memory_bytes / 1e9:,.2f} GB of {holder} of {target.name}"
    problem, trial = f"the step does not fit {room}: {shortfall}.", plan
    settings: dict[str, Any] = {}
    own = None if plan.settings.objective == "sft" else plan.trainer.step.objective
    for change in _savings(plan, target):
        settings |= change
        flags = " ".join(_flag(key, value) for key, value in settings.items())
        logger.info(f"The step does not fit. Trying {flags}")
        spec = plan.spec.with_settings(plan.spec.settings + bound(settings, "the dry run"))
        spec = spell_out(spec, plan.model.vocab_size, target.devices).spec
        trial = make_plan(spec, None, mesh_for(spec.mesh, target.devices), scores_all=True, objective=lambda _: own)
        if not _shortfall(trial, target):
            raise UserError(f"{problem} It fits, in {step_bytes(trial.trainer) / 1e9:,.2f} GB, with {flags}")
    tried = f" Setting {', '.join(settings)} was not enough." * bool(settings)
    raise UserError(f"{problem}{tried} {_smaller_run(trial, target)}")


def _smaller_run(plan: Plan, target: Target) -> str:
    state, parameters = plan.trainer.state_bytes(), plan.model.n_parameters()
    if state < target.memory_bytes:
        return "Choose more memory, a shorter -max_length or a smaller model."
    most = int(float(f"{parameters * target.memory_bytes * _STATE_SHARE / state:.2g}"))
    adapters = ", or train adapters with -config lora" * bool(plan.settings.init_from and not plan.model.config.lora)
    return f"Choose more memory, or a model of about {most:,} parameters where this has {parameters:,}{adapters}."


def _shortfall(plan: Plan, target: Target) -> str | None:
    if (state := plan.trainer.state_bytes()) > target.memory_bytes:
        return f"the weights and the optimizer alone take {state / 1e9:,.2f} GB"
    try:
        needed = step_bytes(plan.trainer)
    except (jax.errors.JaxRuntimeError, MosaicError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        if "RESOURCE_EXHAUSTED" in cause and "hbm" in cause.lower():  # A kernel can also exhaust a core's own memory.
            return f"the compiler says {cause}"
        remedy = "" if plan.settings.attention_kernel == "portable" else f" Try -gin {_quoted(_PORTABLE)}."
        raise RunError(f"the step does not compile for {target.name}. The compiler says {cause}.{remedy}") from None
    return f"it needs {needed / 1e9:,.2f} GB" if needed > target.memory_bytes else None


def _savings(plan: Plan, target: Target) -> Iterator[dict[str, Any]]:
    """Settings that leave the result as it is, the least costly first, and then those that round the weights."""
    mesh, accumulate = plan.trainer.mesh, plan.settings.accumulate
    size = bytes_of(held_shapes(plan.trainer.specs))
    may_round = mesh.size == 1 and not why_not_quantizable(plan.model, mesh)
    smaller = {kind: x for kind, x in quantized_bytes(plan.trainer.specs).items() if x < size} if may_round else {}
    room = target.memory_bytes - (plan.trainer.state_bytes() - size)
    while smaller and size > room:  # Nothing else would help.
        size = smaller.pop(kind := next(iter(smaller)))
        yield {"run.quantize": kind}
    is_state_large = plan.trainer.state_bytes() > target.memory_bytes * _STATE_WORTH_SPLITTING
    if is_state_large and mesh.shape["data"] > count_slices(target.devices):
        yield {"mesh.fsdp": -1}
    if plan.model.config.reversible and plan.settings.activation_megabytes:
        yield {"run.activation_megabytes": 0}
    sequences = plan.settings.batch_size // batch_shards(mesh)
    while accumulate < sequences:
        larger = range(accumulate * _ACCUMULATE_STRIDE, sequences, accumulate)
        accumulate = next((count for count in larger if sequences % count == 0), sequences)
        yield {"run.accumulate": accumulate}
    if keeping := [key for key in _POLICIES if plan.spec.settings.by_key().get(key) not in (None, "all", "disk")]:
        yield dict.fromkeys(keeping, "all")
    yield from ({"run.quantize": kind} for kind in smaller)


def _flag(key: str, value: Any) -> str:
    return f"-quantize {value}" if key == "run.quantize" else f"-gin {_quoted(f'{key} = {value!r}')}"


def _quoted(binding: str) -> str:
    return f'"{binding}"' if "'" in binding else shlex.quote(binding)
