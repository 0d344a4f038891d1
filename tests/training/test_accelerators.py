"""No accelerator is needed to lower a step for one. These show that it lowers, not that it runs."""

import jax
import pytest

from reloom.config.layering import load_config
from reloom.config.settings import tokenizer_options
from reloom.training.plan import make_plan


@pytest.mark.parametrize(
    ("preset", "policy", "offloads"),
    [
        ("reformer_large", "offload", False),  # It is reversible, so it keeps nothing to offload.
        ("relm_large", "offload", True),
        ("gpt2_124m", "offload", True),
        ("gpt2", "keep_products", False),
    ],
)
def test_steps_lower_for_tpu_and_cuda_in_bfloat16(preset, policy, offloads, monkeypatch):
    bindings = ["run.precision = 'bfloat16'", "mesh.fsdp = 2", "mesh.tensor = 2"]
    config = load_config(preset, [*bindings, f"recompute.mixer = {policy!r}", f"recompute.mlp = {policy!r}"])
    plan = make_plan(config, tokenizer_options(config).vocab_size)
    assert len(plan.ignored) == (2 if preset == "reformer_large" else 0)
    trainer = plan.trainer
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    exported = jax.export.export(trainer.jitted(), platforms=["tpu", "cuda"])(*trainer.abstract_arguments())
    program = exported.mlir_module()
    assert "xbf16>" in program
    assert ("pinned_host" in program) == offloads
