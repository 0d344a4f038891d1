"""Which formats a model can take. Its shape and its tokenizer decide, so this is known before it trains."""

from reloom.config.model import ModelConfig
from reloom.convert.families import FAMILIES
from reloom.convert.traits import NoFamilyError, classify
from reloom.data.template import Template
from reloom.export import FORMATS, gguf


def describe_formats(config: ModelConfig, template: Template) -> str:
    """One line. It says why only of GGUF, whose reason is nearly always Hugging Face's too."""
    absent, note = set() if config.lora else {"peft"}, ""
    try:
        classify(config, FAMILIES)
    except NoFamilyError:
        absent |= {"huggingface", "peft"}
    try:
        gguf.describe(config, template)
    except gguf.NoGGUFError as refusal:
        absent.add("gguf")
        note = f". Not gguf, for llama.cpp: the model {refusal.reason}. Preset llama exports to it."
    return ", ".join(form for form in FORMATS if form not in absent) + note
