"""Whether a fine-tune's model would compute, from its source's weights, what the source did.

Shapes show most differences. These are the rest, such as the number of heads or the activation.
"""

import fnmatch
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from reloom.config import saved, session
from reloom.config.model import TRAINING_ONLY, ModelConfig
from reloom.errors import UserError
from reloom.store.differences import summarise
from reloom.store.record import is_free
from reloom.store.stored import StoredWeights
from reloom.training.plan import Plan

logger = logging.getLogger(__name__)

_IN_THE_SHAPES = {
    "axial_depths", "axial_shape", "bias", "d_ff", "d_hidden", "d_model", "max_len", "n_kv_heads", "n_layers",
    "post_norm", "qk_norm", "qkv_bias", "tied_head", "vocab_size",
}  # fmt: skip
_NOT_COMPARED = {*TRAINING_ONLY, *_IN_THE_SHAPES, "lora", "name", "separate_projections"}
Change = tuple[str, Any, Any]  # A setting's name, the source's value and the new one.


def require_same_meaning(plan: Plan, source: StoredWeights, given: Mapping[str, Any]) -> None:
    """`given` holds the weights that are taken from the source."""
    old, new = source.model_config, plan.model.config
    found = [*_in_bindings(plan, source.config_text)] if old is None or old.needs_gin or new.needs_gin else []
    if old is not None:
        ours, theirs = dict(_settings(new, given)), dict(_settings(old, given))
        found += [(key[1], theirs[key], value) for key, value in ours.items() if theirs.get(key, value) != value]
    changes = {name: f"{name}: was {was!r}, is now {now!r}" for name, was, now in found}
    allowed = plan.settings.init_allow
    if refused := [name for name in changes if not any(fnmatch.fnmatchcase(name, pattern) for pattern in allowed)]:
        raise UserError(
            f"the weights of {plan.settings.init_from} were trained with other settings, and would compute something "
            f"else in this model:{summarise([changes[name] for name in refused])}\n"
            f'Keep the source\'s values, or allow the change with -gin "run.init_allow = {[*allowed, *refused]}".'
        )
    if changes:
        logger.info(f"Changed from the source, as run.init_allow permits: {'; '.join(changes.values())}.")


def _settings(config: ModelConfig, given: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """By place and name. A branch that inherits no matrix may be anything."""
    whole = config.to_json()
    stacks = {stack: whole.pop(stack) for stack in ("encoder", "blocks")}
    places = {"": whole}
    for stack, blocks in stacks.items():
        for index, block in enumerate(blocks):
            for name, branch in block["branches"] or ():
                places[f"{stack}.{index}.{name}."] = fields = branch.pop("options", {}) | branch
                fields["activation"] = (fields["activation"] or "relu") if "d_ff" in fields else None
    matrices = [name for name, weight in given.items() if len(weight.shape) > 1]
    for place, fields in places.items():
        if any(name.startswith(place) for name in matrices):
            yield from (((place, name), value) for name, value in fields.items() if name not in _NOT_COMPARED)


def _in_bindings(plan: Plan, source_config: str) -> Iterator[Change]:
    """For Trax's models and a user's own blocks, which only their bindings describe."""
    old, chosen = saved.parse(source_config), {session.full_key(binding) for binding in plan.config.bindings}
    for binding in saved.parse(plan.config_text).bindings:
        name, was = binding.parameter, old.find(binding.key)
        if binding.key not in plan.model_keys or is_free(binding.key) or {name, binding.selector} & _NOT_COMPARED:
            continue
        # Of a partial load, there is no telling which of a stranger's settings belong to the skipped weights.
        if plan.settings.init_skip and not (was and ("head" in name or "activation" in name)):
            continue
        if was.value != binding.value if was else binding.key in chosen:
            yield name, was and was.value, binding.value
