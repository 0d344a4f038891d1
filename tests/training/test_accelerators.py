"""No accelerator is needed to lower a step for one. These show that it lowers, not that it runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from reloom.config.layering import load_config
from reloom.data.sequences import Batch
from reloom.kernels import cudnn_attention, splash_attention
from reloom.kernels.attention import FUSED_KERNELS
from reloom.optimizers import AdamW
from reloom.parallel.sharding import AXES, make_mesh, shard_batch
from reloom.training.objectives import NextToken
from reloom.training.step import Step
from reloom.training.trainer import Trainer
from tests.reference.kernels import assert_trees_close, packed_positions
from tests.tiny import lively_weights, plan_of, tiny_model

FUSED_CALLS = {"tpu": "tpu_custom_call", "cuda": "__cudnn$fmha"}


@pytest.fixture(autouse=True)
def as_if_cudnn_were_installed(monkeypatch):
    """Its call cannot be lowered for an abstract mesh, so the CPUs stand in for GPUs."""
    monkeypatch.setitem(FUSED_KERNELS, "cpu", cudnn_attention)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", lambda least: True)
    monkeypatch.setattr(splash_attention, "_works", lambda *form: True)
    monkeypatch.setattr(cudnn_attention, "_works", lambda *form: True)


def abstract_mesh(shape, kind, platform):
    return AbstractMesh(shape, AXES, (AxisType.Auto,) * 3, abstract_device=AbstractDevice(kind, 1, platform))


def lowered(preset, platform, *bindings):
    config = load_config(preset, ["run.precision = 'bfloat16'", *bindings])
    mesh = abstract_mesh((1, 2, 2), "TPU v5 lite", "tpu") if platform == "tpu" else make_mesh(2, 2)
    plan = plan_of(config, mesh=mesh)
    traced = plan.trainer.jitted().trace(*plan.trainer.abstract_arguments())
    return plan, traced.lower(lowering_platforms=(platform,)).as_text()


def on_both(*case, quick):
    return [pytest.param(*case, name, marks=() if name == quick else pytest.mark.exhaustive) for name in FUSED_CALLS]


@pytest.mark.parametrize(
    ("preset", "policy", "offloads", "platform"),
    [
        *on_both("reformer_large", "offload", False, quick="tpu"),  # It is reversible, so it keeps nothing to offload.
        *on_both("relm_large", "offload", True, quick="tpu"),
        *on_both("gpt2_124m", "offload", True, quick="cuda"),
        *on_both("gpt2", "keep_products", False, quick="tpu"),
    ],
)
@pytest.mark.exhaustive_but("relm_large-offload-True-tpu", "gpt2_124m-offload-True-cuda")
def test_steps_lower_in_bfloat16_with_fused_attention(preset, policy, offloads, platform):
    policies = f"recompute.mixer = {policy!r}", f"recompute.mlp = {policy!r}"
    depth = ["sizes.n_layers = 2"] if platform == "cuda" else []  # The CPUs that stand in would write out every layer.
    plan, program = lowered(preset, platform, *policies, *depth)
    assert bool(plan.spec.settings.find("recompute.mixer")) == (preset != "reformer_large")
    assert "xbf16>" in program
    assert ("pinned_host" in program) == offloads
    assert (FUSED_CALLS[platform] in program) == (preset != "relm_large")
    assert ("PADDING_CAUSAL" in program) == (platform == "cuda" and preset.startswith("gpt2"))


def test_cudnn_is_never_left_for_the_compiler_to_split():
    _, program = lowered("encoder_decoder", "cuda", "sizes.n_layers = 1", "sizes.dropout = 0.0")
    assert FUSED_CALLS["cuda"] in program and "CustomSPMDPartitioning" not in program


def test_the_switch_turns_fused_attention_off():
    _, program = lowered("gpt2", "tpu", "sizes.n_layers = 1", "run.attention_kernel = 'portable'")
    assert FUSED_CALLS["tpu"] not in program


@pytest.mark.parametrize(("name", "extra"), [("reformer", ""), ("gpt2", "recompute.mlp = 'all'")])
def test_only_a_cpu_gets_its_barriers_and_small_chunks(name, extra):
    model = tiny_model(name, extra=f"block.chunk_tokens = 6\n{extra}")
    small, large = "[1,6,16]", "[1,24,16]"

    def found(kind, platform):
        mesh = abstract_mesh((1, 1, 1), kind, platform)
        # With no chunk to skip, each conditional is one that makes a branch finish before the next starts.
        trainer = Trainer(Step(model, AdamW(), objective=NextToken(scored_only=False)), mesh, 1, 48)
        program = str(trainer.jitted().trace(*trainer.abstract_arguments()).jaxpr)
        return {part for part in ("optimization_barrier", "cond[", small, large) if part in program}

    assert found("cpu", "cpu") == {"optimization_barrier", "cond[", small}
    assert found("TPU v5 lite", "tpu") == found("NVIDIA H200", "gpu") == {large}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma3", "reformer", "encoder_decoder"])
def test_a_sharded_step_with_interpreted_splash_equals_the_portable_one(name, monkeypatch):
    monkeypatch.setitem(FUSED_KERNELS, "cpu", splash_attention)
    model, mesh, random = tiny_model(name, extra="data.max_length = 128"), make_mesh(2, 2), np.random.default_rng(0)
    positions, mask = packed_positions([128], [50, 1, 77]), np.float32(random.random((2, 128)) < 0.8)
    batch = Batch(*random.integers(0, 50, (2, 2, 128), np.int32), positions, mask, np.full(2, 128, np.int32))
    rows = shard_batch(lambda first, count: Batch(*(x[first : first + count] for x in batch)), 2, mesh)
    results = {}
    for kernel in ("auto", "portable"):
        trainer = Trainer(Step(model, AdamW(), jnp.float32, attention_kernel=kernel), mesh, 2, 128)
        assert ("pallas_call" in str(trainer.jitted().trace(*trainer.abstract_arguments()).jaxpr)) == (kernel == "auto")
        trainer.initialise(0, lively_weights(model))
        loss = trainer.one_step(rows, np.array([0, 1], np.uint32), 0.01)["loss"]
        results[kernel] = jax.device_get((loss, trainer.state.optimizer))  # Adam's first moments are the gradients.
    assert_trees_close(*results.values(), tolerance=1e-5)
