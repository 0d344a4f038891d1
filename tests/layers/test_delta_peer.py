"""The gated delta rule against the linear layer of `transformers`' Qwen3-Next."""

import jax
import numpy as np
import pytest

from reloom.config.options import BlockOptions
from reloom.layers import Context
from reloom.layers.delta import GatedDelta
from tests.formats.samples import run_without
from tests.reference.kernels import normal, packed_positions

pytestmark = pytest.mark.integration

WIDTH, HEADS, D_HEAD, LENGTH, EPS = 12, 3, 8, 150, 1e-6
PEER = """
import torch, transformers
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet
layer = Qwen3NextGatedDeltaNet(transformers.Qwen3NextConfig(**request["config"]), 0)
layer.load_state_dict({name: torch.tensor(value) for name, value in request["weights"].items()})
x = torch.tensor(request["x"], requires_grad=True)
y = layer(torch.nn.functional.rms_norm(x, x.shape[-1:], eps=request["config"]["rms_norm_eps"]))
y.square().sum().backward()
answer = y.tolist(), x.grad.tolist()
"""


def in_their_layout(weights, half_lives):
    def by_head(matrix, parts):
        return matrix.reshape(WIDTH, parts, HEADS, -1).swapaxes(1, 2).reshape(WIDTH, -1).T

    return {
        "in_proj_qkvz.weight": by_head(np.hstack([weights["qkv.kernel"], weights["gate.kernel"]]), 4),
        "in_proj_ba.weight": by_head(weights["rates.kernel"], 2),
        "conv1d.weight": weights["conv.filters"].T[:, None],
        "dt_bias": weights["decay.bias"],
        "A_log": weights["decay.log_scale"] - np.log(half_lives),
        "norm.weight": weights["head_norm.scale"],
        "out_proj.weight": weights["out.kernel"].T,
    }


def test_outputs_and_gradients_equal_those_of_transformers():
    branch = GatedDelta(HEADS, D_HEAD, 4, (2, 32), options=BlockOptions(norm="rms", norm_eps=EPS, bias=False))
    specs = enumerate(branch.weight_specs(WIDTH).items())
    weights = {name: spec.mean + 0.4 * normal(*spec.shape, seed=seed) for seed, (name, spec) in specs}
    weights["norm.scale"] = np.ones(WIDTH, np.float32)
    x = normal(1, LENGTH, WIDTH)

    def objective(x):
        y = branch.update(weights, x, Context(packed_positions([LENGTH])))
        return (y * y).sum(), y

    gradient, y = jax.jit(jax.grad(objective, has_aux=True))(x)

    config = {"hidden_size": WIDTH, "rms_norm_eps": EPS, "linear_conv_kernel_dim": 4}
    config |= {"linear_num_key_heads": HEADS, "linear_num_value_heads": HEADS}
    config |= {"linear_key_head_dim": D_HEAD, "linear_value_head_dim": D_HEAD}
    theirs = {name: value.tolist() for name, value in in_their_layout(weights, [32, 8, 2]).items()}
    their_y, their_gradient = run_without(["reloom"], PEER, {"config": config, "weights": theirs, "x": x.tolist()})
    np.testing.assert_allclose(y, their_y, atol=1e-4)
    np.testing.assert_allclose(gradient, their_gradient, atol=1e-4 * np.abs(their_gradient).max())
