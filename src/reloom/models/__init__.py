"""Blocks and models. Importing this package registers them with gin."""

from reloom.models.blocks import DeltaBlock, FullBlock, GPT2Block, LocalBlock, LSHBlock, ReLMBlock
from reloom.models.building import build_model
from reloom.models.families import GPT2, Gemma3, Llama, Qwen2, Qwen3
from reloom.models.language_model import LanguageModel
from reloom.models.named import Decoder, EncoderDecoder, FastReformer, ReLM
from reloom.models.ngrams import NGrams

__all__ = [
    "GPT2",
    "Decoder",
    "DeltaBlock",
    "EncoderDecoder",
    "FastReformer",
    "FullBlock",
    "GPT2Block",
    "Gemma3",
    "LSHBlock",
    "LanguageModel",
    "Llama",
    "LocalBlock",
    "NGrams",
    "Qwen2",
    "Qwen3",
    "ReLM",
    "ReLMBlock",
    "build_model",
]
