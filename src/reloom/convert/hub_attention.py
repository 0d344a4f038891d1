"""The keys of config.json that describe rotary positions and sliding layers. Each has an older and a newer spelling."""

from collections.abc import Mapping
from typing import Any

from reloom.convert.config_keys import ConfigKeys
from reloom.convert.families import Family

_FULL, _SLIDING = "full_attention", "sliding_attention"
# For each kind of scaling, its keys and the fields of `RopeScaling`.
_SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "original_max_position_embeddings": "original_max_len",
    },
}


def read(keys: ConfigKeys, family: Family, n_layers: int, max_len: int) -> dict[str, Any]:
    keys.require("partial_rotary_factor", (1.0,))
    older, newer = (keys.get(key, {}, dict) for key in ("rope_scaling", "rope_parameters"))
    settings = _read_sliding(keys, family, n_layers) if family.sliding else {}
    if family.sliding == "pattern":
        by_layer = ConfigKeys(newer, f"rope_parameters in {keys.where}")
        full, sliding = by_layer.get(_FULL, {}, dict) | older, by_layer.get(_SLIDING, {}, dict)
        by_layer.require_all_read()
        base, scaling = _read_rope(sliding, keys, keys.get("rope_local_base_freq", 1e4, float), max_len)
        if scaling:
            raise keys.unsupported("rope_parameters", "Reloom does not scale the positions of sliding layers")
        settings["sliding_rope_base"], usual_base = base, 1e6
    else:
        full, usual_base = older or newer, 1e4
    base, scaling = _read_rope(full, keys, keys.get("rope_theta", usual_base, float), max_len)
    return settings | {"rope_base": base, "rope_scaling": scaling}


def write(family: Family, settings: Mapping[str, Any]) -> dict[str, Any]:
    """In the older spelling, which every release of `transformers` reads, and other programs too."""
    scaling, sliding = settings["rope_scaling"], settings["sliding_layers"]
    config: dict[str, Any] = {"rope_theta": float(settings["rope_base"])}
    if scaling:
        fields = {key: scaling[ours] for key, ours in _SCALINGS[scaling["kind"]].items()}
        floats = {key: float(value) for key, value in fields.items() if key.endswith("factor")}
        config["rope_scaling"] = {"rope_type": scaling["kind"], **fields, **floats}
    if family.sliding:
        config["layer_types"] = [_SLIDING if layer in sliding else _FULL for layer in range(settings["n_layers"])]
        config |= {"sliding_window": settings["window"]} if sliding else {}
    if family.sliding == "last_layers":
        config["use_sliding_window"] = bool(sliding)
    if family.sliding == "pattern":
        config["rope_local_base_freq"] = float(settings["sliding_rope_base"])
    return config


def _read_rope(rope: Mapping[str, Any], outer: ConfigKeys, base: float, max_len: int) -> tuple[float, Any]:
    keys = ConfigKeys(rope, f"the RoPE scaling in {outer.where}")
    keys.require("partial_rotary_factor", (1.0,))
    older_kind = keys.require("type", tuple(_SCALINGS))
    kind = keys.require("rope_type", tuple(dict.fromkeys((older_kind, *_SCALINGS))))
    defaults = {"original_max_position_embeddings": max_len}
    scaling = {ours: keys.get(key, defaults.get(key), float) for key, ours in _SCALINGS[kind].items()}
    if absent := [key for key, ours in _SCALINGS[kind].items() if scaling[ours] is None]:
        raise keys.unsupported(absent[0], f"{kind} scaling needs a number")
    base = keys.get("rope_theta", base, float)
    keys.require_all_read()
    return float(base), {"kind": kind, **scaling} if scaling else None


def _read_sliding(keys: ConfigKeys, family: Family, n_layers: int) -> dict[str, Any]:
    window = None if keys.is_null("sliding_window") else keys.get("sliding_window", 4096, int)
    if family.sliding == "pattern":
        keys.get("_sliding_window_pattern", None, int)  # `transformers` writes it, but reads only the other.
        period = keys.get("sliding_window_pattern", 6, int) or 1
        slides = [(layer + 1) % period != 0 for layer in range(n_layers)]
    else:
        window = window if keys.get("use_sliding_window", False, bool) else None
        first = keys.get("max_window_layers", 28, int)
        slides = [window is not None and layer >= first for layer in range(n_layers)]
    types = keys.get("layer_types", [_SLIDING if slide else _FULL for slide in slides], list)
    if len(types) != n_layers or any(kind not in (_FULL, _SLIDING) for kind in types):
        raise keys.unsupported("layer_types", f"Reloom needs {_FULL} or {_SLIDING} for each of {n_layers} layers")
    sliding = [layer for layer, kind in enumerate(types) if kind == _SLIDING]
    if sliding and not window:
        raise keys.unsupported("layer_types", "no sliding_window is in use")
    return {"sliding_layers": sliding} | ({"window": window} if sliding else {})
