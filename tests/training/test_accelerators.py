"""No accelerator is needed to lower a step for one. These show that it lowers, not that it runs."""

import jax
import pytest

from reloom.config.layering import load_config
from reloom.config.settings import tokenizer_options
from reloom.training.plan import make_plan


@pytest.mark.parametrize(
    ("preset", "offloads"), [("reformer_large", False), ("relm_large", True), ("gpt2_124m", True), ("gpt2", False)]
)
def test_steps_lower_for_tpu_and_cuda_in_bfloat16(preset, offloads):
    bindings = ["run.precision = 'bfloat16'", "mesh.fsdp = 2", "mesh.tensor = 2"]
    config = load_config(preset, bindings + ["recompute.mixer = 'offload'", "recompute.mlp = 'offload'"] * offloads)
    trainer = make_plan(config, tokenizer_options(config).vocab_size).trainer
    exported = jax.export.export(trainer.jitted(), platforms=["tpu", "cuda"])(*trainer.abstract_arguments())
    program = exported.mlir_module()
    assert "xbf16>" in program
    assert ("pinned_host" in program) == offloads
