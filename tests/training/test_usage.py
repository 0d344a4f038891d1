import math
from types import SimpleNamespace

import jax
import pytest

from reloom.training import meter
from reloom.training.objectives import NextToken
from tests.runs import read_metrics, train_tiny
from tests.tiny import tiny_model


@pytest.mark.parametrize(("extra", "per_weight"), [("", 6), ("lora.rank = 2\n", 4)], ids=["whole", "adapters"])
def test_flops_count_every_matmul_and_the_head_for_scored_tokens_only(extra, per_weight):
    model = tiny_model("llama", 512, extra)  # Two layers of width 16, with two heads of 8 that share their keys.
    kernels = [(16, 16), (16, 8), (16, 8), (16, 16), (16, 32), (16, 32), (32, 16)]
    adapters = sum(2 * (inputs + outputs) for inputs, outputs in kernels) if extra else 0
    attention = 3 * 2 * 2 * 16 * 24  # Forward and twice back, scores and values, multiply and add, over half the keys.
    layer = per_weight * sum(inputs * outputs for inputs, outputs in kernels) + 6 * adapters + attention
    assert NextToken().flops(model, 48, tokens=1000, scored=250) == 1000 * 2 * layer + 250 * per_weight * 16 * 512


def test_the_reported_mfu_counts_the_head_for_scored_tokens_only(tmp_path, monkeypatch):
    monkeypatch.setattr(meter, "peak_flops", lambda mesh, dtype: 1e9)
    counts, add = [], meter.Meter.add
    monkeypatch.setattr(meter.Meter, "add", lambda self, *step: counts.append(step[1]) or add(self, *step))
    reports = read_metrics(train_tiny(tmp_path / "run"))
    model = tiny_model("gpt2", 300)
    for report, count in zip(reports, counts, strict=True):
        unscored = 1 - float(count["scored"] / count["tokens"])
        flops = model.flops_per_token(48) - unscored * 6 * 16 * 384  # The vocabulary is padded to 384.
        assert 0.2 < unscored < 0.9 and report["mfu"] == pytest.approx(report["tokens_per_second"] * flops / 1e9)


def test_devices_that_keep_no_statistics_give_no_peak_memory():
    def refuse():
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: MemoryStats is only supported for addressable devices")

    assert math.isnan(meter.peak_memory_bytes(SimpleNamespace(local_devices=[SimpleNamespace(memory_stats=refuse)])))
