"""The architectures that other programs have too. Each file holds a family's gin model and its tables.

A new family is a file like `gemma3.py`, and an entry in `FAMILIES`.
"""

from reloom.models.families.gemma3 import GEMMA3, Gemma3
from reloom.models.families.gpt2 import GPT2, GPT2_FAMILY
from reloom.models.families.llama import LLAMA, Llama
from reloom.models.families.qwen import QWEN2, QWEN3, Qwen2, Qwen3

# Llama and its variants, by gin name. They are large enough to be fine-tuned with adapters, which GPT-2 is not.
FAMILIES = {family.name: family for family in (LLAMA, QWEN2, QWEN3, GEMMA3)}
HUB_FAMILIES = (GPT2_FAMILY, *FAMILIES.values())
# A model that fits several takes the first. Llama's come last, since a Qwen2 is also a Llama with biases.
GGUF_ARCHITECTURES = tuple(a for family in sorted(HUB_FAMILIES, key=lambda f: f is LLAMA) for a in family.gguf)

__all__ = ["FAMILIES", "GGUF_ARCHITECTURES", "GPT2", "GPT2_FAMILY", "HUB_FAMILIES", "Gemma3", "Llama", "Qwen2", "Qwen3"]
