"""What the compiled step sends between devices."""

import math

import pytest

from reloom.optimizers import AdamW, Muon
from reloom.parallel.collectives import bytes_by_kind, collectives
from reloom.parallel.sharding import make_mesh
from reloom.training.step import Step
from reloom.training.trainer import Trainer
from tests.tiny import FAMILIES, MODELS, tiny_model

pytestmark = pytest.mark.integration

WIDE = "sizes.d_model = 32\nsizes.dropout = 0.1\n"
DEEP = "sizes.n_layers = 16\n"
KINDS = {"whole": "", "lora": "lora.rank = 4\n", "loop": DEEP, "lora_loop": DEEP + "lora.rank = 4\n"}


def cases(*quick):
    every = [(name, kind) for name in MODELS | FAMILIES for kind in KINDS if not ("trax" in name and "loop" in kind)]
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.exhaustive) for case in every]


def sent(model, mesh, batch_size, optimizer=AdamW, **options):
    return collectives(Trainer(Step(model, optimizer(), **options), mesh, batch_size, 48).compiled.as_text())


def float32_bytes(specs):
    return sum(4 * math.prod(spec.shape) for spec in specs)


@pytest.mark.parametrize(("name", "kind"), cases(("gpt2", "whole")))
def test_fsdp_moves_the_weights_and_no_activations(name, kind):
    alike = "sizes.n_layers = 1\n" if name == "gpt2" else ""  # Another layer would only repeat the first.
    model = tiny_model(name, extra=WIDE + alike + KINDS[kind])
    # The larger batch is cut into chunks, for the feed-forward branches and for the loss.
    small, large = (bytes_by_kind(sent(model, make_mesh(fsdp=4), size)) for size in (4, 400))
    assert small == large
    assert 1 <= sum(large.values()) / float32_bytes(model.specs().values()) <= 3.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["loop", "lora_loop"])
def test_muon_adds_little_to_what_fsdp_moves(kind):
    model = tiny_model("llama", extra=WIDE + KINDS[kind])
    adamw, muon = (sum(bytes_by_kind(sent(model, make_mesh(fsdp=4), 4, rule)).values()) for rule in (AdamW, Muon))
    # A device sends its quarter of each matrix, and gets it back.
    assert 0 < muon - adamw <= float32_bytes(spec for spec in model.specs().values() if spec.trainable) / 2 + 256


@pytest.mark.parametrize(("name", "kind"), cases(("relm", "loop")))
def test_data_parallelism_sums_each_gradient_once(name, kind):
    model = tiny_model(name, extra=WIDE + KINDS[kind])
    found = sent(model, make_mesh(), 800, accumulate=2)
    assert {(one.kind, one.in_loop) for one in found} == {("all-reduce", False)}
    gradients = float32_bytes(spec for spec in model.specs().values() if spec.trainable)
    assert 0 <= bytes_by_kind(found)["all-reduce"] - gradients <= 32  # The loss and the counts of tokens.


@pytest.mark.parametrize("name", ["relm", pytest.param("reformer", marks=pytest.mark.exhaustive)])
def test_a_blocks_matrices_are_gathered_again_for_the_backward_pass_and_not_kept(name):
    model = tiny_model(name, extra=WIDE + DEEP)
    specs = [spec for spec in model.specs().values() if len(spec.shape) > 1]
    twice = float32_bytes(spec for spec in specs if spec.role == "matrix")
    assert bytes_by_kind(sent(model, make_mesh(fsdp=4), 4))["all-gather"] == float32_bytes(specs) + twice
