"""Sizes a run without reading data, allocating weights or writing anything."""

from typing import Any

from reloom.config.settings import tokenizer_options
from reloom.config.statements import Config
from reloom.data.sources import find_tokenizer
from reloom.training.finetuning import select_weights
from reloom.training.job import resolve_source
from reloom.training.plan import make_plan
from reloom.training.summary import warn_of_surprises


def dry_run(config: Config, trust_code: bool = False) -> dict[str, Any]:
    config, source = resolve_source(config, trust_code)
    options = tokenizer_options(config)
    tokenizer = source.tokenizer if source else options.model and find_tokenizer(options.model, options.symbols)
    plan = make_plan(config, tokenizer.vocab_size if tokenizer else options.vocab_size)
    if source:
        select_weights(plan, source)
    warn_of_surprises(plan)
    state, temporary = plan.trainer.state_bytes(), plan.trainer.temporary_bytes()
    return {
        "config": plan.config_text,
        "model": plan.model.name,
        "parameters": plan.model.n_parameters(),
        "flops_per_token": plan.model.flops_per_token(plan.max_length),
        "devices": plan.trainer.mesh.size,
        "state_bytes": state,
        "temporary_bytes": temporary,
        "step_bytes": state + temporary,
    }
