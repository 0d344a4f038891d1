"""The architectures that other programs have too. Each file holds a family's gin model and its tables.

A new family is a file like `smollm3.py`, and an entry in `FAMILIES`.
"""

from reloom.models.families.gemma import GEMMA, GEMMA2, GEMMA3, Gemma3
from reloom.models.families.gpt2 import GPT2, GPT2_FAMILY
from reloom.models.families.granite import GRANITE, GRANITE4
from reloom.models.families.lfm2 import LFM2_FAMILY
from reloom.models.families.llama import LLAMA, Llama
from reloom.models.families.mistral import MINISTRAL, MINISTRAL3, MISTRAL
from reloom.models.families.olmo import OLMO2, OLMO3
from reloom.models.families.phi3 import PHI3
from reloom.models.families.qwen import QWEN2, QWEN3, Qwen2, Qwen3
from reloom.models.families.qwen35 import QWEN35
from reloom.models.families.smollm3 import SMOLLM3

# Llama and its variants, by gin name. They are large enough to be fine-tuned with adapters, which GPT-2 is not.
# A model that fits several, and is named for none of them, takes the first.
FAMILIES = {
    family.name: family
    for family in (
        *(LLAMA, QWEN2, QWEN3, QWEN35, GEMMA3, GEMMA2, GEMMA, MISTRAL, MINISTRAL, MINISTRAL3),
        *(SMOLLM3, GRANITE, GRANITE4, PHI3, OLMO2, OLMO3, LFM2_FAMILY),
    )
}
HUB_FAMILIES = (GPT2_FAMILY, *FAMILIES.values())
# Qwen2's comes first, since a Qwen2 is also a Llama with biases.
GGUF_ARCHITECTURES = tuple(a for family in sorted(HUB_FAMILIES, key=lambda f: f is not QWEN2) for a in family.gguf)

__all__ = ["FAMILIES", "GGUF_ARCHITECTURES", "GPT2", "GPT2_FAMILY", "HUB_FAMILIES", "Gemma3", "Llama", "Qwen2", "Qwen3"]
