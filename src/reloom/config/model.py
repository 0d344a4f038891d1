"""Builds the model that the config in force describes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gin

from reloom.compat import tl
from reloom.config.settings import Sizes
from reloom.errors import ReloomError, UserError
from reloom.models.language_model import LanguageModel
from reloom.models.stock import StockModel
from reloom.registry import wanted_settings


def build_model(factory: Callable[..., Any] | None, vocab_size: int, max_length: int) -> LanguageModel:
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
        model.check_length(max_length)
        model.weight_shapes()
    except ReloomError:
        raise
    except (TypeError, ValueError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0] or "one of its own checks failed"
        raise UserError(f"cannot build {name}: {cause}. Check its gin bindings and sizes.*.") from error
    return model


def unused_sizes(factory: Callable[..., Any]) -> set[str]:
    sizes = dataclasses.asdict(Sizes())
    return {
        f"sizes.{name}" for name in sizes.keys() - wanted_settings(factory, **sizes).keys() if sizes[name] is not None
    }


def bound_model() -> Callable[..., Any] | None:
    return gin.get_bindings("reloom.run").get("model")
