"""Blocks and models. Importing this package registers them with gin."""

from reloom.models.blocks import FullBlock, GPT2Block, LocalBlock, LSHBlock, ReLMBlock
from reloom.models.decoder import GPT2, Decoder, FastReformer, ReLM
from reloom.models.encoder_decoder import EncoderDecoder
from reloom.models.language_model import LanguageModel

__all__ = [
    "GPT2",
    "Decoder",
    "EncoderDecoder",
    "FastReformer",
    "FullBlock",
    "GPT2Block",
    "LSHBlock",
    "LanguageModel",
    "LocalBlock",
    "ReLM",
    "ReLMBlock",
]
