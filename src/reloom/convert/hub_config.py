"""Between a family's config.json and the parameters of its gin model."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from reloom.config.settings import Sizes
from reloom.convert import hub_attention
from reloom.convert.config_keys import ConfigKeys
from reloom.convert.families import FAMILIES, GPT2, Family
from reloom.errors import UserError

logger = logging.getLogger(__name__)

_LONGEST_DEFAULT_SEQUENCE = 1024
_MOST_LAYERS = 1024
# Keys that cannot change the logits of a trained model.
_INERT = """
    _name_or_path _commit_hash _from_model_config _attn_implementation_autoset transformers_version
    transformers.js_config unsloth_version unsloth_fixed is_llama_config dtype torch_dtype tokenizer_class
    bos_token_id eos_token_id pad_token_id unk_token_id sep_token_id
    initializer_range attention_dropout attn_pdrop embd_pdrop pretraining_tp gradient_checkpointing
    use_cache cache_implementation output_past output_attentions output_hidden_states return_dict
    chunk_size_feed_forward reorder_and_upcast_attn n_ctx max_sequence_length
    id2label label2id _num_labels task_specific_params do_sample max_length temperature top_k top_p
    summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
""".split()  # noqa: SIM905


def read_config(config: Mapping[str, Any], source: str) -> tuple[Family, dict[str, Any]]:
    keys = ConfigKeys(config, f"the config.json of {source}")
    family = _family(keys, source)
    if keys.get("quantization_config", None, object):
        raise UserError(f"{source} has a quantization_config. Use the model that it was quantized from.")
    for key, allowed in {**family.fixed, "is_encoder_decoder": (False,)}.items():
        keys.require(key, allowed)
    settings = {ours: keys.get(key, default, kind) for key, (ours, default, kind) in family.settings.items()}
    for key, (ours, default, _) in family.settings.items():
        if keys.is_null(key) and ours == "n_kv_heads":
            settings[ours] = None
        elif keys.is_null(key) and default is not None:
            raise UserError(f"{keys.where} is damaged: {key} is null. Restore it.")
    if settings.get("n_kv_heads") == settings["n_heads"]:
        settings["n_kv_heads"] = None
    if settings["n_layers"] > _MOST_LAYERS:
        raise UserError(f"{keys.where} gives {settings['n_layers']:,} layers; the limit is {_MOST_LAYERS:,}.")
    if family.rotary:
        settings |= hub_attention.read(keys, family, settings["n_layers"], settings["max_len"])
        _require_architecture(keys, family)
    if family is not GPT2:
        keys.require_all_read(_INERT)
    elif unknown := keys.unread([*_INERT, "architectures"]):  # Published GPT-2s carry years of leftovers.
        logger.warning(f"{keys.where} sets {', '.join(unknown)}, which is no part of GPT-2 and has no effect.")
    return family, settings


def gin_text(family: Family, settings: Mapping[str, Any]) -> str:
    sizes = {field.name for field in dataclasses.fields(Sizes)}
    bindings = {
        "run.model": f"@{family.name}",
        "data.max_length": min(settings["max_len"], _LONGEST_DEFAULT_SEQUENCE),
        **{f"{'sizes' if name in sizes else family.name}.{name}": repr(value) for name, value in settings.items()},
    }
    del bindings[f"{family.name}.vocab_size"]  # The tokenizer gives it.
    return "".join(f"{key} = {value}\n" for key, value in bindings.items())


def write_config(family: Family, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are from `traits.classify`."""
    config = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        **{key: settings[setting.ours] for key, setting in family.settings.items()},
        **{key: allowed[0] for key, allowed in family.fixed.items() if allowed[0]},
    }
    if family.rotary:
        return config | hub_attention.write(family, settings)
    return config | dict.fromkeys(("embd_pdrop", "attn_pdrop"), settings["dropout"])


def _family(keys: ConfigKeys, source: str) -> Family:
    model_type, known = keys.get("model_type", None, str), {family.model_type: family for family in FAMILIES}
    if model_type not in known:
        hint = "That Gemma 3 also reads images; google/gemma-3-1b-it is text only."
        raise UserError(
            f"{source} is a model of type {model_type!r}, and only {', '.join(map(repr, known))} can be imported. "
            + (hint if model_type == "gemma3" else "Try HuggingFaceTB/SmolLM2-135M-Instruct.")
        )
    return known[model_type]


def _require_architecture(keys: ConfigKeys, family: Family) -> None:
    """Another class may have the same weights and still compute something else."""
    known = [family.architecture, *(family.name + ending for ending in ("Model", "TextModel"))]
    if any(str(name).lower() not in map(str.lower, known) for name in keys.get("architectures", [], list)):
        raise keys.unsupported("architectures", f"Reloom has only {family.architecture}")
