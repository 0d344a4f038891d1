import math
from types import SimpleNamespace

import jax
import pytest

from reloom.config.layering import load_config
from reloom.training import meter
from reloom.training.plan import make_plan


@pytest.mark.parametrize(("bindings", "per_weight"), [([], 6), (["lora.rank = 2", "run.init_from = 'base'"], 4)])
def test_mfu_counts_the_head_for_scored_tokens_only(bindings, per_weight):
    model = make_plan(load_config("llama", ["sizes.d_model = 32", *bindings]), 512).model
    mfu = meter.mfu_of(model, 64, peak=1e9)
    assert mfu(1000, 1.0) == pytest.approx(model.flops_per_token(64) / 1e6)
    assert mfu(1000, 1.0) - mfu(1000, 0.25) == pytest.approx(0.75 * per_weight * 32 * 512 / 1e6)


def test_devices_that_keep_no_statistics_give_no_peak_memory():
    def refuse():
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: MemoryStats is only supported for addressable devices")

    assert math.isnan(meter.peak_memory_bytes(SimpleNamespace(local_devices=[SimpleNamespace(memory_stats=refuse)])))
