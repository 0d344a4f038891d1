"""Starting from the weights of another run or a bundle."""

import fnmatch
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from reloom.config import saved, session
from reloom.config.registry import parameters
from reloom.config.statements import Binding, Config, bound
from reloom.errors import UserError
from reloom.models.language_model import LanguageModel
from reloom.store.differences import differences, summarise

logger = logging.getLogger(__name__)


def with_model_of(config: Config, config_text: str, trusted: bool) -> Config:
    """A config that names no model takes the saved one, under its own bindings."""
    if config.find("run.model"):
        return config
    inherited = saved.model_bindings(config_text)
    confined = inherited if trusted else saved.confined(inherited)
    with session.in_force(Config(confined.imports)):

        def is_optimizer_or_schedule(binding: Binding) -> bool:
            module = session.registered(binding.selector, binding.where).wrapped.__module__
            return module.startswith(("reloom.optimizers", "trax.optimizers", "trax.supervised"))

        inherited = confined.where(lambda binding: not is_optimizer_or_schedule(binding))
        model = inherited.values_of("run")["model"].name
        factory = session.registered(model.rpartition("/")[2], "the saved config.gin").wrapped
    if not inherited.find(f"{model}.max_len") and "max_len" in parameters(factory):
        # The position tables keep their size, however short the new rows are.
        inherited += bound({f"{model}.max_len": inherited.values_of("data")["max_length"]}, "the saved config.gin")
    return inherited + config


def select_weights(
    model: LanguageModel, source: Mapping[str, np.ndarray], patterns: Sequence[str], origin: str
) -> dict[str, np.ndarray]:
    """Every weight must match by name and shape, except those that `patterns` allow to be skipped."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    shapes = model.weight_shapes()
    skipped = sorted(name for name in {*source, *shapes} if any(fnmatch.fnmatchcase(name, p) for p in patterns))
    given = {name: weight for name, weight in source.items() if name not in skipped}
    if problems := differences(given, {name: x for name, x in shapes.items() if name not in skipped}):
        raise UserError(
            f"the weights of {origin} do not fit this model:{summarise(problems)}\n"
            "Keep the source's model and sizes, as the preset finetune does, or allow a partial load, as in "
            "-gin \"run.init_skip = ['blocks.3.*']\"."
        )
    logger.info(f"Starting from {len(given)} weights of {origin}." + f" Skipped: {', '.join(skipped)}." * bool(skipped))
    return given
