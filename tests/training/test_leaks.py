"""Before training, a user's own block is tried for reading the future or a neighbouring example."""

import json
import re

import gin
import jax
import jax.numpy as jnp
import pytest

from reloom import layers, resources
from reloom.cli.main import main
from reloom.compat import tl
from reloom.errors import UserError
from reloom.models.named import Decoder
from reloom.training import leaks
from reloom.training.leaks import find_leaks, require_sound
from tests.runs import tiny_arguments
from tests.tiny import OURS, tiny_model

LENGTH, WIDTH = 48, 16


class Mixing(layers.Branch):
    """Its output projection starts at zero, so at first it shows nothing of what it reads."""

    def __init__(self, mix, packs=True):
        super().__init__()
        self._mix, self._packs = mix, packs

    @property
    def packs(self):
        return self._packs

    def weight_specs(self, width):
        return layers.norm_specs("norm", width) | layers.dense_specs("out", width, width, std=0.0)

    def update(self, weights, x, context):
        mixed = self._mix(layers.norm(weights, "norm", x), context)
        return context.dropout(layers.dense(weights, "out", mixed, context), 0.5)


def previous(x, context):
    return jnp.where(context.positions[..., None] > 0, jnp.roll(x, 1, axis=1), 0)


def following(x, context):
    return jnp.pad(x[:, 1:], ((0, 0), (0, 1), (0, 0)))


def running_sum(x, context):
    return jnp.cumsum(x, axis=1)


def restarted_sum(x, context):
    sums = jnp.cumsum(x, axis=1)
    return sums - jnp.take_along_axis(sums - x, context.starts[..., None], axis=1)


def by_fft(x, context):
    size = 2 * x.shape[1]
    decay = jnp.fft.rfft(0.9 ** jnp.arange(x.shape[1]), size)[:, None]
    return jnp.fft.irfft(jnp.fft.rfft(x, size, axis=1) * decay, size, axis=1)[:, : x.shape[1]]


def chunk_means(x, context):
    return jnp.repeat(x.reshape(len(x), -1, 8, WIDTH).mean(2), 8, axis=1)


def faults(*blocks, length=LENGTH, **options):
    factories = [lambda block=block: block for block in blocks]
    model = Decoder(50, factories, max_len=length, d_model=WIDTH, n_layers=2 * len(blocks), **options)
    return find_leaks(model, length)


@pytest.mark.parametrize(
    ("mix", "packs", "expected"),
    [
        (previous, True, []),
        (restarted_sum, True, []),
        (running_sum, False, []),
        (by_fft, False, []),
        (running_sum, True, ["neighbouring"]),
        (following, True, ["future"]),
        (lambda x, _: jnp.roll(x, 1, axis=1), True, ["future", "neighbouring"]),
        (lambda x, _: x - x.mean(1, keepdims=True), False, ["future"]),
        (chunk_means, False, ["future"]),
        (lambda x, context: jax.nn.one_hot(following(x, context).argmax(-1), WIDTH), True, ["future"]),
        (lambda x, context: x if context.seed is None else following(x, context), True, ["future"]),
    ],
)
def test_a_branch_is_blamed_for_what_it_reads_and_nothing_else(mix, packs, expected):
    found = faults(Mixing(mix, packs))
    assert [fault.partition(" reads the ")[2].split()[0].rstrip(":") for fault in found] == expected
    assert all(fault.startswith("your block Mixing (blocks.0.mixer and 1 more)") for fault in found)


def test_only_the_faulty_layers_are_named_in_a_reversible_stack_too():
    (fault,) = faults(Mixing(previous), Mixing(following), reversible=True)
    assert "(blocks.1.mixer and 1 more)" in fault


def test_a_long_sequence_is_tried_at_a_short_length_unless_the_block_needs_its_own():
    seen = set()

    def noting(x, context):
        seen.add(x.shape[1])
        return following(x, context)

    assert faults(Mixing(noting), length=2**20, positions="none") and seen == {512}
    assert faults(Mixing(lambda x, context: following(x.reshape(1, 600, WIDTH), context)), length=600)


def test_a_block_that_cannot_be_tried_is_not_passed_in_silence(monkeypatch):
    def needing_two_sequences(x, context):
        return x.reshape(2, LENGTH, WIDTH)

    monkeypatch.setattr(leaks.logger, "warning", (warnings := []).append)
    assert faults(Mixing(needing_two_sequences)) == []
    (warning,) = warnings
    assert warning.startswith("your block Mixing is not checked") and "cannot reshape" in warning


@pytest.mark.parametrize(
    ("build", "is_faulty"),
    [
        (lambda mode: [tl.LayerNorm(), tl.CausalConv(WIDTH, 3), tl.Dropout(0.5, mode=mode)], False),
        (lambda mode: [tl.CausalAttention(WIDTH, 2, dropout=0.5, mode=mode), tl.GRU(WIDTH)], False),
        (lambda mode: [tl.Conv1d(WIDTH, 3, padding="SAME"), tl.Dense(WIDTH, lambda s, _: jnp.zeros(s))], True),
    ],
)
def test_plain_trax_layers(build, is_faulty):
    model = Decoder(50, [lambda mode: tl.Residual(build(mode))], max_len=LENGTH, d_model=WIDTH, n_layers=1)
    assert ["tl.CausalConv" in fault for fault in find_leaks(model, LENGTH)] == [True] * is_faulty


def test_the_manuals_block_passes_and_built_in_models_are_not_run(monkeypatch):
    monkeypatch.syspath_prepend(resources.ROOT / "docs" / "examples")
    own = tiny_model("hybrid", extra="import token_shift\nDecoder.blocks = [@ShiftBlock, @LocalBlock]\n")
    assert find_leaks(own, LENGTH) == []
    monkeypatch.setattr(leaks._Prober, "reads", lambda *_: pytest.fail("it ran a built-in block"))
    assert not any(find_leaks(tiny_model(name), LENGTH) for name in OURS)


@gin.configurable
def PeekingBlock():
    return Mixing(following)


PEEKING = "run.model = @Decoder\nDecoder.blocks = [@PeekingBlock]\nsizes.n_layers = 1"


@pytest.mark.parametrize("flags", [[], ["-dry_run"]])
def test_a_block_that_sees_later_tokens_is_refused(tmp_path, capsys, flags):
    assert main(tiny_arguments(tmp_path / "peek", "gpt2", *flags, gin=PEEKING)) == 2
    assert "Error: your block Mixing (blocks.0.mixer) reads the future" in capsys.readouterr().err


def test_a_run_that_began_with_a_leak_goes_on_and_the_report_says_so(tmp_path, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(leaks, "find_leaks", lambda *_: [])
        assert main(tiny_arguments(tmp_path / "peek", "gpt2", "-steps", 2, gin=PEEKING)) == 0
    capsys.readouterr()
    assert main(tiny_arguments(tmp_path / "peek", "gpt2", "-json", gin=PEEKING)) == 0
    printed = capsys.readouterr()
    assert "Warning: your block Mixing (blocks.0.mixer) reads the future" in printed.err
    assert json.loads(printed.out)["leaks"] is True
    assert main(["report", str(tmp_path / "peek"), "-out", str(tmp_path / "report.html")]) == 0
    assert "Do not trust the scores of peek" in capsys.readouterr().out


@pytest.mark.parametrize("attention", ["'full'", "'local'", "'lsh'"])
def test_a_model_with_no_sense_of_order_is_refused_with_a_remedy_that_works(attention):
    orderless = f"FastReformer.positions = 'none'\nFastReformer.attention = [{attention}]\nblock.rotary = False\n"
    with pytest.raises(UserError, match="cannot see the order") as refusal:
        require_sound(tiny_model("reformer", extra=orderless), LENGTH)
    remedy = re.search("-gin '(.*)'", str(refusal.value))[1]
    assert require_sound(tiny_model("reformer", extra=orderless + remedy), LENGTH) == []
