"""The keys of config.json that many families have: those of rotary positions, and of each layer's kind.

Each has an older and a newer spelling. Both are read, and the older is written, which every release of `transformers`
reads, and other programs too.
"""

import math
from collections.abc import Sequence
from typing import Any

from reloom.models.families.decoder import all_but_every
from reloom.models.families.family import ConfigKeys, Parameters

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = "original_max_position_embeddings"
# For each kind of scaling, its keys and the fields of `RopeScaling`.
_SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {ORIGINAL: "original_max_len", **{key: key for key in ("factor", "low_freq_factor", "high_freq_factor")}},
    "yarn": {
        ORIGINAL: "original_max_len",
        **{key: key for key in ("factor", "attention_factor", "beta_fast", "beta_slow")},
    },
}


def rope_keys(keys: ConfigKeys, default: dict[str, Any] | None = None) -> ConfigKeys:
    older, newer = (keys.get(key, {}, dict) for key in ("rope_scaling", "rope_parameters"))
    return ConfigKeys(older or newer or default or {}, f"the RoPE scaling in {keys.where}")


def read_rope(
    keys: ConfigKeys, max_len: int, base: float = 1e4, rope: ConfigKeys | None = None, is_partial: bool = False
) -> Parameters:
    """`base` is the family's default. A family that has more keys in `rope_keys` reads them first, and gives `rope`."""
    rope = rope or rope_keys(keys)
    for place in () if is_partial else (keys, rope):
        place.require("partial_rotary_factor", (1.0,))
    older_kind = rope.require("type", tuple(_SCALINGS))
    kind = rope.require("rope_type", tuple(dict.fromkeys((older_kind, *_SCALINGS))))
    defaults = {ORIGINAL: max_len} | (_yarn_defaults(rope, max_len) if kind == "yarn" else {})
    scaling = {ours: rope.get(key, defaults.get(key), float) for key, ours in _SCALINGS[kind].items()}
    if absent := [key for key, ours in _SCALINGS[kind].items() if scaling[ours] is None]:
        raise rope.unsupported(absent[0], f"{kind} scaling needs a number")
    theta = rope.get("rope_theta", keys.get("rope_theta", base, float), float)
    rope.require_all_read()
    return {"rope_base": float(theta), "rope_scaling": {"kind": kind, **scaling} if scaling else None}


def _yarn_defaults(rope: ConfigKeys, max_len: int) -> dict[str, Any]:
    rope.require("truncate", (True,))
    rope.get("finetuned", None, bool)
    factor = rope.get("factor", max_len / (rope.get(ORIGINAL, max_len, float) or 1), float)
    shares = [rope.get(key, 0, float) for key in ("mscale", "mscale_all_dim")]
    over, under = (1 + 0.1 * share * math.log(max(factor, 1)) for share in (shares if all(shares) else (1, 0)))
    return {"factor": factor, "attention_factor": over / under, "beta_fast": 32.0, "beta_slow": 1.0}


def write_rope(parameters: Parameters) -> dict[str, Any]:
    config: dict[str, Any] = {"rope_theta": float(parameters["rope_base"])}
    if scaling := parameters["rope_scaling"]:
        fields = {key: scaling[ours] for key, ours in _SCALINGS[scaling["kind"]].items()}
        floats = {key: float(value) for key, value in fields.items() if key != ORIGINAL}
        config["rope_scaling"] = {"rope_type": scaling["kind"], **fields, **floats}
    return config


def read_rotary_share(keys: ConfigKeys, rope: ConfigKeys, default: float) -> Parameters:
    return {"rotary_share": rope.get("partial_rotary_factor", keys.get("partial_rotary_factor", default, float), float)}


def read_two_ropes(keys: ConfigKeys, max_len: int, base: float, sliding_base: float | None = None) -> Parameters:
    """For a family whose sliding layers are never scaled. Without `sliding_base` they share the others' by default."""
    where, given = f"rope_parameters in {keys.where}", keys.get("rope_parameters", {}, dict)
    by_layer = ConfigKeys(given if {FULL, SLIDING} & given.keys() else {FULL: given}, where)
    full, sliding = by_layer.get(FULL, {}, dict) | keys.get("rope_scaling", {}, dict), by_layer.get(SLIDING, {}, dict)
    by_layer.require_all_read()
    rope = read_rope(keys, max_len, base, ConfigKeys(full, where))
    own = read_rope(ConfigKeys({}, where), max_len, sliding_base or rope["rope_base"], ConfigKeys(sliding, where))
    if own["rope_scaling"]:
        raise keys.unsupported("rope_parameters", "Reloom does not scale the positions of sliding layers")
    return rope | {"sliding_rope_base": own["rope_base"]}


def read_layers(keys: ConfigKeys, kind: str, is_of_kind: Sequence[bool]) -> list[int]:
    """The layers of `kind`, where the rest have full attention. `is_of_kind` is what the older keys say of each."""
    types = keys.get("layer_types", [kind if chosen else FULL for chosen in is_of_kind], list)
    if len(types) != len(is_of_kind) or any(other not in (FULL, kind) for other in types):
        raise keys.unsupported("layer_types", f"Reloom needs {FULL} or {kind} for each of {len(is_of_kind)} layers")
    return [layer for layer, other in enumerate(types) if other == kind]


def write_layers(kind: str, layers: Sequence[int], n_layers: int) -> dict[str, Any]:
    return {"layer_types": [kind if layer in layers else FULL for layer in range(n_layers)]}


def periodic(period: int, n_layers: int) -> list[bool]:
    """True for each layer but every `period`th."""
    chosen = all_but_every(period or 1, n_layers)
    return [layer in chosen for layer in range(n_layers)]


def read_window(keys: ConfigKeys, default: int | None = 4096) -> int | None:
    return None if keys.is_null("sliding_window") else keys.get("sliding_window", default, int)


def read_sliding(keys: ConfigKeys, window: int | None, slides: Sequence[bool]) -> Parameters:
    sliding = read_layers(keys, SLIDING, slides)
    if sliding and not window:
        raise keys.unsupported("layer_types", "no sliding_window is in use")
    return {"sliding_layers": sliding} | ({"window": window} if sliding else {})


def write_sliding(parameters: Parameters) -> dict[str, Any]:
    sliding = parameters["sliding_layers"]
    window = {"sliding_window": parameters["window"]} if sliding else {}
    return write_layers(SLIDING, sliding, parameters["n_layers"]) | window


def read_one_window(keys: ConfigKeys, parameters: Parameters, default: int | None) -> Parameters:
    """Every layer slides, unless the window spans the whole context."""
    window = read_window(keys, default)
    slides = window is not None and window < parameters["max_len"]
    return {"sliding_layers": list(range(parameters["n_layers"])), "window": window} if slides else {}


def write_one_window(parameters: Parameters) -> dict[str, Any]:
    return {"sliding_window": parameters["window"] if parameters["sliding_layers"] else None}
