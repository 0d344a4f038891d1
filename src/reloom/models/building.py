"""From a `ModelConfig` to a model. No gin binding has a say here."""

import dataclasses
from collections.abc import Sequence

from reloom.config.model import ModelConfig
from reloom.errors import UserError
from reloom.layers import Block
from reloom.layers.building import build_block
from reloom.layers.stack import Stack
from reloom.models.encoder_decoder import EncoderDecoderModel
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.ngrams import NGramModel, pool_of
from reloom.models.stacked import StackedModel


def build_model(config: ModelConfig, mode: str = "eval") -> LanguageModel:
    if config.needs_gin:
        raise UserError(f"{config.name} has parts that only its gin file can build. Load it with reloom.load.")
    base = build_stacked(dataclasses.replace(config, lora=None), mode)
    return AdaptedModel(base, config.lora) if config.lora else base


def build_stacked(config: ModelConfig, mode: str, given: Sequence[Block] = ()) -> StackedModel:
    """`given` holds a block for each layer, of which only a user's own are used."""
    if pool_of(config):
        return NGramModel(config, mode)
    blocks = [
        given[index] if block.branches is None else build_block(block, mode)
        for index, block in enumerate(config.blocks)
    ]
    stack = Stack("blocks", blocks, config.reversible, config.recompute)
    if not config.encoder:
        return StackedModel(config, stack, mode)
    encoder = Stack("encoder", [build_block(block, mode) for block in config.encoder], recompute=config.recompute)
    return EncoderDecoderModel(config, encoder, stack, mode)
