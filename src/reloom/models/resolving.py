"""Runs a gin config once, for the model that it names."""

import dataclasses
from collections.abc import Callable
from typing import Any

from reloom.compat import tl
from reloom.config import session, statements
from reloom.config.options import LoRAConfig
from reloom.config.registry import wanted_settings
from reloom.config.settings import Sizes, data_options
from reloom.config.statements import Config
from reloom.errors import ReloomError, UserError
from reloom.models.building import build_model
from reloom.models.families import FAMILIES
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.stock import StockModel


def model_in_force(factory: Callable[..., Any] | None, vocab_size: int, max_length: int) -> LanguageModel:
    """Call it within `session.in_force`."""
    if factory is None:
        raise UserError("the config names no model. Add a line such as: run.model = @FastReformer")
    name = factory.__name__
    shared = wanted_settings(factory, max_len=max_length, **dataclasses.asdict(Sizes()))

    def build(mode: str) -> Any:
        return factory(vocab_size=vocab_size, **shared, **wanted_settings(factory, mode=mode))

    try:
        model = build("eval")
        if not isinstance(model, tl.Layer):
            raise UserError(f"run.model = @{name} is not a model. Try @FastReformer, @ReLM or @GPT2.")
        if not isinstance(model, LanguageModel):
            model = StockModel(build, vocab_size, max_length, "eval", name)
        model = _lengthened(model, max_length)
        model.check_length(max_length)
        model.specs()
    except ReloomError:
        raise
    except (TypeError, ValueError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0] or "one of its own checks failed"
        raise UserError(f"cannot build {name}: {cause}. Check its gin bindings and sizes.*.") from error
    lora = LoRAConfig()
    return AdaptedModel(model, lora) if lora.rank else model


def _lengthened(model: LanguageModel, length: int) -> LanguageModel:
    """With no position table, a model may be fine-tuned on longer sequences. It keeps its buckets."""
    if length <= model.max_len or model.why_not_longer() or model.config.needs_gin or model.name in FAMILIES:
        return model
    return build_model(dataclasses.replace(model.config, max_len=length))


def unused_sizes(factory: Callable[..., Any]) -> set[str]:
    sizes = dataclasses.asdict(Sizes())
    return {
        f"sizes.{name}" for name in sizes.keys() - wanted_settings(factory, **sizes).keys() if sizes[name] is not None
    }


def model_from(config: Config, vocab_size: int) -> tuple[LanguageModel, Config]:
    """The model that `config` names, and its settings with every default spelt out."""
    max_length = data_options(config).max_length
    with session.in_force(config):
        model = model_in_force(session.bound_value("reloom.run", "model"), vocab_size, max_length)
        head = {"run.model": config.values_of("run")["model"], "data.max_length": max_length}
        return model, statements.bound(head, "the model") + session.in_use(config)
