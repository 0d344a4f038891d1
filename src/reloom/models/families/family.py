"""What describes a family: its config.json, read and written from one table, and the names of its weights."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from reloom.errors import UserError

logger = logging.getLogger(__name__)

Parameters = dict[str, Any]  # Those of a family's gin model, by name.
# What a model must be like to count as one of a family; see matching.py. A tuple holds several values that will do.
Traits = Mapping[str, Any]
EITHER = (False, True)

_MOST_LAYERS = 1024
# Keys that cannot change the logits of a trained model.
_INERT = """
    _name_or_path _commit_hash _from_model_config _attn_implementation_autoset transformers_version model_name
    transformers.js_config unsloth_version unsloth_fixed is_llama_config dtype torch_dtype tokenizer_class
    bos_token_id eos_token_id pad_token_id unk_token_id sep_token_id
    initializer_range attention_dropout attn_pdrop embd_pdrop pretraining_tp gradient_checkpointing
    use_cache cache_implementation output_past output_attentions output_hidden_states return_dict
    chunk_size_feed_forward reorder_and_upcast_attn n_ctx max_sequence_length
    id2label label2id _num_labels task_specific_params do_sample max_length temperature top_k top_p
    summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
""".split()  # noqa: SIM905


class ConfigKeys:
    """A JSON config from someone else, read so that each key is checked and none is passed over."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, Mapping):
            raise UserError(f"{where} is damaged: it is {values!r}, not a JSON object. Restore it.")
        self._values, self.where = values, where
        self._read: set[str] = set()

    def get(self, key: str, default: Any, expected: Any) -> Any:
        """A null counts as absent. Numbers must be finite and not negative."""
        self._read.add(key)
        if (value := self._values.get(key)) is None:
            return default
        fits = isinstance(value, int | float if expected is float else expected)
        if expected in (int, float):
            fits = fits and not isinstance(value, bool) and 0 <= value < (2**31 if expected is int else math.inf)
        if not fits:
            raise UserError(f"{self.where} is damaged: {key} is {value!r}. Restore it.")
        return value

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def is_null(self, key: str) -> bool:
        return self._values.get(key, ...) is None

    def require(self, key: str, allowed: tuple[Any, ...]) -> Any:
        """Its value, which is the first that is allowed if the key is absent."""
        if (value := self.get(key, allowed[0], object)) not in allowed:
            raise self.unsupported(key, f"Reloom has only {', '.join(map(repr, allowed))}")
        return value

    def unsupported(self, key: str, reason: str) -> UserError:
        return UserError(
            f"{self.where} has {key} = {self._values.get(key)!r}, and {reason}. "
            "It would compute something else, so it cannot be imported."
        )

    def unread(self, inert: Iterable[str] = ()) -> list[str]:
        return sorted({key for key, value in self._values.items() if value is not None} - {*self._read, *inert})

    def require_all_read(self, inert: Iterable[str] = ()) -> None:
        if unknown := self.unread(inert):
            raise UserError(
                f"{self.where} sets {', '.join(unknown)}, which Reloom does not know. If that cannot change what the "
                "model computes, delete it in a local copy of the folder, and use the copy."
            )


class Setting(NamedTuple):
    """A key of config.json: the gin parameter that it becomes, and its value in `transformers` when it is absent."""

    ours: str
    default: Any
    type: type = int


class Fused(NamedTuple):
    """A module that holds the parts of one of our kernels in another order."""

    module: str
    parts: tuple[str, ...]


Modules = Mapping[str, str | Fused | Mapping[str, str]]


@dataclasses.dataclass(frozen=True)
class WeightNames:
    """Our layers, and another program's modules. A fused kernel that it keeps apart has a module for each part.

    An entry for one weight, such as 'mixer.decay.bias', gives its tensor's whole name.
    """

    layers: Mapping[str, str]
    block: str  # With {} for its number.
    block_layers: Modules
    transposes: bool = True  # Whether its blocks' kernels are [out, in]. Ours are [in, out].
    norm_offset: float = 0.0  # What its norms add to their stored scale.
    convolving: Modules = dataclasses.field(default_factory=dict)  # These win in a block that has a convolution.
    filter_axes: tuple[int, ...] = (1,)  # Those between the channels and the taps.

    def with_block_layers(self, more: Modules, **changes: Any) -> "WeightNames":
        return dataclasses.replace(self, block_layers={**self.block_layers, **more}, **changes)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A shape of model that llama.cpp computes exactly."""

    name: str  # llama.cpp's.
    traits: Traits
    names: WeightNames
    interleaves: bool = False  # Whether RoPE pairs neighbours, where Reloom pairs the halves of a head.
    ties_head: bool = True  # Whether the embedding can stand in for the head.
    keys: Callable[[Parameters], Mapping[str, Any]] = lambda parameters: {}  # Beyond those that all have.
    # llama.cpp divides attention's logits by the root of this.
    query_scalar: Callable[[Parameters], float] = lambda parameters: parameters["d_head"]
    # By the name of a block's tensor: other values for the fields of its `formats.tensors.Tensor`.
    changes: Callable[[Parameters], Mapping[str, Mapping[str, np.ndarray | float]]] = lambda parameters: {}
    # Where Ollama has code of its own for it: the tokenizers that this reads rightly, by llama.cpp's names.
    ollama_tokenizers: tuple[str, ...] | None = None


class Wrapper(NamedTuple):
    """A checkpoint that holds a text model, under `text_config`, beside a vision model."""

    model_type: str
    hub_class: str
    ties_head: bool = True  # Where its own config is silent.
    body: str | None = "model.language_model"  # Once loaded. None if `transformers` loads the text model alone.


@dataclasses.dataclass(frozen=True)
class Family:
    name: str  # In gin.
    model_type: str
    hub_class: str
    traits: Traits
    settings: Mapping[str, Setting]
    fixed: Mapping[str, tuple[Any, ...]]  # Keys that may have only these values, which all mean the same.
    # For the keys that are not one parameter each.
    read_more: Callable[[ConfigKeys, Parameters], Parameters]
    write_more: Callable[[Parameters], dict[str, Any]]
    names: WeightNames
    gguf: tuple[Architecture, ...] = ()
    # The endings of constants that older releases of `transformers` saved as weights.
    buffers: tuple[str, ...] = (".rotary_emb.inv_freq",)
    inert: str = ""  # Its own keys that `transformers` does not read, or that matter only in training.
    wrapper: Wrapper | None = None
    is_strict: bool = True  # Whether an unknown key or class is refused.

    def read_config(self, keys: ConfigKeys) -> Parameters:
        for key, allowed in {**self.fixed, "is_encoder_decoder": (False,)}.items():
            keys.require(key, allowed)
        parameters = {ours: keys.get(key, default, kind) for key, (ours, default, kind) in self.settings.items()}
        for key, (ours, default, _) in self.settings.items():
            if ours == "n_kv_heads":
                if keys.is_null(key) or parameters[ours] == parameters["n_heads"]:
                    parameters[ours] = None
            elif keys.is_null(key) and default is not None:
                raise UserError(f"{keys.where} is damaged: {key} is null. Restore it.")
        if parameters["n_layers"] > _MOST_LAYERS:
            raise UserError(f"{keys.where} gives {parameters['n_layers']:,} layers; the limit is {_MOST_LAYERS:,}.")
        parameters |= self.read_more(keys, parameters)
        if self.is_strict:
            # Another class may have the same weights and still compute something else.
            stem = self.hub_class.removesuffix("ForCausalLM")
            known = {name.lower() for name in (self.hub_class, f"{stem}Model", f"{stem}TextModel")}
            if any(str(name).lower() not in known for name in keys.get("architectures", [], list)):
                raise keys.unsupported("architectures", f"Reloom has only {self.hub_class}")
            keys.require_all_read([*_INERT, *self.inert.split()])
        elif unknown := keys.unread([*_INERT, "architectures"]):
            logger.warning(f"{keys.where} sets {', '.join(unknown)}, which has no effect on a {self.name}.")
        return parameters

    def write_config(self, parameters: Parameters) -> dict[str, Any]:
        """`parameters` are from `classify`."""
        return {
            "model_type": self.model_type,
            "architectures": [self.hub_class],
            **{key: parameters[setting.ours] for key, setting in self.settings.items()},
            **{key: allowed[0] for key, allowed in self.fixed.items() if allowed[0]},
            **self.write_more(parameters),
        }


def with_defaults(settings: Mapping[str, Setting], **defaults: Any) -> dict[str, Setting]:
    return {key: setting._replace(default=defaults.get(key, setting.default)) for key, setting in settings.items()}
