import json

import gin
import pytest

from reloom import layers
from reloom.config import session
from reloom.config.model import ModelConfig
from reloom.config.statements import parse
from reloom.errors import UserError
from reloom.models import build_model
from tests.tiny import FAMILIES, OURS, tiny_model

UNUSUAL = (
    "block.rotary = True\nblock.rope_scaling = {'kind': 'linear', 'factor': 2}\nSwiGLU.d_hidden = 24\nlora.rank = 2\n"
)
HOSTILE = "block.bias = False\nblock.norm = 'rms'\nSwiGLU.d_hidden = 5\nLoU.gate = 'raw'\nLo.d_hidden = 3\n"


@pytest.mark.parametrize("extra", ["", UNUSUAL], ids=["plain", "unusual"])
@pytest.mark.parametrize("name", [*OURS, *FAMILIES])
def test_json_builds_the_same_model_whatever_gin_holds(name, extra):
    model = tiny_model(name, extra=extra)
    with session.in_force(parse(HOSTILE, "test")):
        rebuilt = build_model(ModelConfig.from_json(json.loads(json.dumps(model.config.to_json()))))
    assert rebuilt.config == model.config and rebuilt.specs() == model.specs()


class Doubled(layers.FeedForward):
    def transform(self, weights, x, context):
        return 2 * super().transform(weights, x, context)


@gin.configurable
def ComposedBlock(d_model, subclassed=False):
    return layers.Block(mixer=layers.LocalAttention(3, 2, 8), mlp=(Doubled if subclassed else layers.FeedForward)(24))


def test_only_a_users_own_code_needs_gin():
    blocks = "Decoder.blocks = [@ComposedBlock]\nblock.bias = False\n"
    composed = tiny_model("hybrid", extra=blocks)
    assert build_model(composed.config).specs() == composed.specs()
    assert "blocks.0.mlp.up.bias" not in composed.specs()
    for model in (
        tiny_model("hybrid", extra=blocks + "ComposedBlock.subclassed = True"),
        tiny_model("trax_transformer"),
    ):
        with pytest.raises(UserError, match="only its gin file"):
            build_model(model.config)


def test_differences_name_what_changes_the_function():
    config = tiny_model("gpt2").config
    assert not config.differences(tiny_model("gpt2", extra="sizes.dropout = 0.1\nrecompute.mlp = 'all'").config)
    changes = config.differences(tiny_model("gpt2", extra="block.activation = 'relu'").config)
    assert set(changes.values()) == {("gelu", "relu")} and all(path.endswith("activation") for path in changes)


@pytest.mark.parametrize("change", [{"from_the_future": 1}, {"d_model": "wide"}, {"positions": "sine"}])
def test_an_unknown_or_damaged_setting_is_refused_by_name(change):
    with pytest.raises(UserError, match=next(iter(change))):
        ModelConfig.from_json(tiny_model("gpt2").config.to_json() | change)


def test_a_bare_spec_gets_its_role_and_axes_from_its_name():
    found = {
        name: (spec.role, spec.axes)
        for name, shape in {"a.out.kernel": (4, 6), "a.in.kernel": (4, 6), "a.table": (2, 3, 4), "a.gain": (4,)}.items()
        for spec in [layers.Spec(shape, 0.1, 1.0).completed(name)]
    }
    assert found == {
        "a.out.kernel": ("matrix", ("hidden", "embed")),
        "a.in.kernel": ("matrix", ("embed", "hidden")),
        "a.table": ("other", (None, "embed", "hidden")),
        "a.gain": ("vector", (None,)),
    }


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Llama.n_kv_heads = 3", "does not divide"),
        ("Llama.sliding_layers = [9]", "from 0 to"),
        ("Llama.rope_scaling = {'kind': 'dynamic', 'factor': 2}", "'dynamic' is not known"),
        ("Llama.rope_scaling = {'factor': 2}", "Write a dict"),
        ("lora.rank = 2\nlora.layers = ['q_proj']", r"matches nothing.*blocks\.0\.mixer\.qkv\.q"),
    ],
)
def test_impossible_settings_are_refused(binding, message):
    with pytest.raises(UserError, match=message):
        tiny_model("llama", extra=binding)
