"""Sizes a run without reading data, allocating weights or writing anything."""

from typing import Any

from reloom.config.settings import tokenizer_options
from reloom.config.statements import Config
from reloom.convert.importing import read_outline
from reloom.data.sources import find_tokenizer
from reloom.parallel.collectives import bytes_by_kind, collectives
from reloom.parallel.compile_only import Target
from reloom.training import finetuning
from reloom.training.fitting import require_fit
from reloom.training.job import resolve_source, source_name
from reloom.training.memory import step_bytes
from reloom.training.plan import Plan, make_plan
from reloom.training.summary import describe_devices, warn_of_surprises


def dry_run(config: Config, trust_code: bool = False, target: Target | None = None) -> dict[str, Any]:
    """For `target`, whose memory the step must fit, or else for this machine's devices."""
    plan = _plan(config, trust_code, target)
    warn_of_surprises(plan)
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


def _plan(config: Config, trust_code: bool, target: Target | None) -> Plan:
    """That of plain text, whose step takes the most memory."""
    devices = target.devices if target else None
    if target and (origin := source_name(config)) and (outline := read_outline(origin)):
        return make_plan(finetuning.shaped_like(config, outline), outline.vocab_size, devices=devices, scores_all=True)
    config, source = resolve_source(config, trust_code)
    options = tokenizer_options(config)
    tokenizer = source.tokenizer if source else options.model and find_tokenizer(options.model, options.symbols)
    plan = make_plan(
        config, tokenizer.vocab_size if tokenizer else options.vocab_size, devices=devices, scores_all=True
    )
    if source:
        finetuning.select_weights(plan, source)
    return plan
