"""Sizes a run without reading data, allocating weights or writing anything."""

import logging
import shlex
from collections.abc import Iterator
from typing import Any

import jax

from reloom.compat.mosaic import MosaicError
from reloom.config.layering import Given
from reloom.config.statements import bound
from reloom.data.sources import find_tokenizer
from reloom.errors import RunError, UserError
from reloom.parallel.collectives import bytes_by_kind, collectives
from reloom.parallel.sharding import batch_shards, count_slices
from reloom.parallel.topology import Target
from reloom.store.run_folder import RunFolder
from reloom.training import finetuning
from reloom.training.plan import Plan, make_plan, mesh_for
from reloom.training.resolving import resolve, spell_out
from reloom.training.resuming import OtherRunError
from reloom.training.summary import describe_devices, warn_of_surprises
from reloom.training.trainer import step_bytes

logger = logging.getLogger(__name__)

_POLICIES = ("recompute.mixer", "recompute.mlp")
_PORTABLE = "run.attention_kernel = 'portable'"
_STATE_WORTH_SPLITTING = 1 / 8  # Of a chip's memory.
_ACCUMULATE_STRIDE = 4  # Each try is a compilation, which takes minutes.


def require_fit(plan: Plan, target: Target) -> None:
    """Compiles the step. Any settings that the error names have been compiled too, and fit."""
    logger.info(f"Compiling for {target.name}. A large model takes minutes.")
    if not (shortfall := _shortfall(plan, target)):
        return
    problem = f"the step does not fit the {target.memory_bytes / 1e9:,.2f} GB of a chip of {target.name}: {shortfall}."
    settings: dict[str, Any] = {}
    for change in _savings(plan, target):
        settings |= change
        flags = " ".join(f"-gin {_quoted(f'{key} = {value!r}')}" for key, value in settings.items())
        logger.info(f"It does not fit. Trying {flags}")
        spec = plan.spec.with_settings(plan.spec.settings + bound(settings, "the dry run"))
        spec = spell_out(spec, plan.model.vocab_size, target.devices).spec
        trial = make_plan(spec, mesh=mesh_for(spec.mesh, target.devices), scores_all=True)
        if not _shortfall(trial, target):
            raise UserError(f"{problem} It fits, in {step_bytes(trial.trainer) / 1e9:,.2f} GB, with {flags}")
    tried = f" Setting {', '.join(settings)} was not enough." * bool(settings)
    raise UserError(f"{problem}{tried} Choose more or larger chips, a shorter -max_length or a smaller model.")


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
    """Settings that leave the result as it is, the least costly first."""
    mesh, accumulate = plan.trainer.mesh, plan.settings.accumulate
    is_state_large = plan.trainer.state_bytes() > target.memory_bytes * _STATE_WORTH_SPLITTING
    if is_state_large and mesh.shape["data"] > count_slices(target.devices):
        yield {"mesh.fsdp": -1}
    sequences = plan.settings.batch_size // batch_shards(mesh)
    while accumulate < sequences:
        larger = range(accumulate * _ACCUMULATE_STRIDE, sequences, accumulate)
        accumulate = next((count for count in larger if sequences % count == 0), sequences)
        yield {"run.accumulate": accumulate}
    if keeping := [key for key in _POLICIES if plan.spec.settings.by_key().get(key) not in (None, "all", "disk")]:
        yield dict.fromkeys(keeping, "all")


def _quoted(binding: str) -> str:
    return f'"{binding}"' if "'" in binding else shlex.quote(binding)


def dry_run(
    given: Given, folder: RunFolder | None = None, trust_code: bool = False, target: Target | None = None
) -> dict[str, Any]:
    """For `target`, whose memory the step must fit, or else for this machine's devices."""
    devices = target.devices if target else None
    try:
        resolved = resolve(given, folder, trust_code, devices, sizes_only=bool(target))
    except OtherRunError:
        assert folder
        logger.info(f"{folder.path} holds another run, so this describes a new one, for another -dir.")
        resolved = resolve(given, None, trust_code, devices, sizes_only=bool(target))
    spec, options = resolved.spec, resolved.spec.tokenizer
    named = (
        options.model and not resolved.template and find_tokenizer(options.model, options.symbols, resolved.locations)
    )
    # Plain text is assumed, since its step takes the most memory.
    plan = make_plan(spec, named.vocab_size if named else None, mesh_for(spec.mesh, devices), scores_all=True)
    if resolved.source:
        finetuning.select_weights(plan, resolved.source)
    warn_of_surprises(plan, resolved)
    if target:
        require_fit(plan, target)
    trainer, flops = plan.trainer, plan.model.flops_per_token(plan.max_length)
    return {
        "config": plan.config_text,
        "model": plan.model.name,
        "parameters": plan.model.n_parameters(),
        "flops_per_token": flops,
        "flops_per_step": flops * plan.max_length * plan.settings.batch_size,
        "devices": trainer.mesh.size,
        "layout": describe_devices(plan),
        "state_bytes": trainer.state_bytes(),
        "temporary_bytes": trainer.temporary_bytes(),
        "step_bytes": step_bytes(trainer),
        "collective_bytes": bytes_by_kind(collectives(trainer.compiled.as_text())) if trainer.mesh.size > 1 else {},
        **({"topology": target.name, "chip_bytes": target.memory_bytes} if target else {}),
    }
