"""The gin text that was saved with some weights, and what of it may run."""

from typing import Any

from reloom.config import session, statements
from reloom.config.settings import data_options
from reloom.config.statements import Config
from reloom.data.options import DataOptions
from reloom.errors import UserError

_NOT_THE_MODEL = ("run", "data", "tokenizer", "mesh", "recompute")
_MODEL_MODULES = ("reloom.layers.", "reloom.models.", "reloom.config.", "trax.layers.", "trax.models.")
# Trax files these with its layers and models, but they read files or weights that the config names.
_READS_FILES = ("FromFile", "BERT", "Pretrained")
_REMEDY = "If you trust where it came from, add -trust_code."


def parse(config_text: str) -> Config:
    return statements.parse(config_text.rstrip() + "\n", "the saved config.gin", may_include=False)


def saved_data_options(config_text: str) -> DataOptions:
    return data_options(parse(config_text))


def model_bindings(config_text: str) -> Config:
    """The part of a saved config that may describe the model."""

    return statements.expand_macros(parse(config_text)).model_part()


def confined(config: Config) -> Config:
    """Refuses a config that would import or call anything but the model code of Reloom and Trax."""

    def is_model_code(name: str, where: str) -> bool:
        target: Any = session.registered(name.rpartition("/")[2], where).wrapped
        return target.__module__.startswith(_MODEL_MODULES) and not any(
            word in target.__name__ for word in _READS_FILES
        )

    for statement in config.imports:
        if statement.module.partition(".")[0] not in ("reloom", "trax"):
            raise UserError(f"{statement.where} imports {statement.module}, which would run its code. {_REMEDY}")
    # The rest, such as the optimizer's settings, is never called. All model code is registered already.
    kept = config.where(lambda b: b.selector in _NOT_THE_MODEL or is_model_code(b.selector, b.where)).bindings
    for binding in kept:
        for reference in statements.references(binding.value):
            if reference.sigil == "@" and not is_model_code(reference.name, binding.where):
                raise UserError(f"{binding.where} would call {reference}, which is not model code. {_REMEDY}")
    return Config(bindings=kept)
