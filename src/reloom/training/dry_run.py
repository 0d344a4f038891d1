"""Sizes a run without preparing data, allocating weights or writing anything."""

import functools
import logging
from typing import Any

from reloom.config.layering import Given
from reloom.data.sources import find_tokenizer
from reloom.parallel.collectives import bytes_by_kind, collectives
from reloom.parallel.topology import Target
from reloom.store.run_folder import RunFolder
from reloom.training import finetuning
from reloom.training.leaks import require_sound
from reloom.training.memory import require_fit
from reloom.training.methods import objective_for
from reloom.training.plan import make_plan, mesh_for
from reloom.training.resolving import resolve
from reloom.training.resuming import OtherRunError
from reloom.training.summary import describe_devices, warn_of_surprises
from reloom.training.trainer import step_bytes

logger = logging.getLogger(__name__)


def dry_run(
    given: Given, folder: RunFolder | None = None, trust_code: bool = False, target: Target | None = None
) -> dict[str, Any]:
    """For `target`, whose memory the step must fit, or else for this machine's devices."""
    devices = target.devices if target else None
    try:
        resolved = resolve(given, folder, trust_code, devices, sizes_only=bool(target), may_fetch=False)
    except OtherRunError:
        assert folder
        logger.info(f"{folder.path} holds another run, so this describes a new one, for another -dir.")
        resolved = resolve(given, None, trust_code, devices, sizes_only=bool(target), may_fetch=False)
    spec, options = resolved.spec, resolved.spec.tokenizer
    named = (
        options.model and not resolved.template and find_tokenizer(options.model, options.symbols, resolved.locations)
    )
    # Plain text is assumed, since its step takes the most memory.
    size, objective = (
        named.vocab_size if named else None,
        functools.partial(objective_for, spec, resolved.teacher, None),
    )
    plan = make_plan(spec, size, mesh_for(spec.mesh, devices), scores_all=True, objective=objective)
    if resolved.source:
        finetuning.select_weights(plan, resolved.source)
    require_sound(plan.model, plan.max_length, is_new=resolved.draft.saved is None)
    warn_of_surprises(plan, resolved)
    if target:
        logger.info(f"Compiling for {target.name}. A large model takes minutes.")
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
