"""`evaluate -by_position` and `-max_length`."""

import errno
import json

import jax
import numpy as np
import pytest

import reloom
from reloom.cli.main import main
from reloom.data.options import DataOptions
from reloom.data.prepare import encode_sources
from reloom.errors import UserError
from reloom.evaluation.loss import Evaluator, position_ranges, sequences_for
from reloom.parallel.sharding import make_mesh
from reloom.store import files
from tests.runs import PAIRS, train_tiny
from tests.tiny import lively_weights, tiny_model

pytestmark = pytest.mark.integration

NO_TABLE = "Decoder.positions = 'none'\nDecoder.blocks = [@LocalBlock]\nblock.rotary = True\nsizes.n_layers = 1\n"
LONG = [{"text": " ".join(response for _, response in PAIRS)}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("positions") / "run", "hybrid", gin=NO_TABLE)


@pytest.fixture(scope="module")
def model(run):
    return reloom.load(run)


def packed_pairs(run, model, other, length, scratch):
    cache = encode_sources([f"{run}.tsv"], DataOptions(), model.loaded.tokenizer, scratch, model.loaded.template)
    return sequences_for(other, cache, model.loaded.tokenizer, length, scoring=True)


def test_ranges_double_and_cover_the_sequence():
    assert [(span.start, span.stop) for span in position_ranges(48)] == [(0, 8), (8, 16), (16, 32), (32, 48)]
    assert position_ranges(8) == [range(8)] and position_ranges(2**20)[-1] == range(2**19, 2**20)


@pytest.mark.parametrize("name", ["llama", "encoder_decoder"])
def test_each_range_has_the_loss_of_its_tokens_in_each_example_alone(run, model, tmp_path, name):
    other = tiny_model(name, model.loaded.tokenizer.vocab_size, "sizes.n_layers = 1\n")
    weights, sequences = lively_weights(other), packed_pairs(run, model, other, 48, tmp_path)
    score = Evaluator(other, sequences, make_mesh(), 8, by_position=True).score(weights)

    batch, examples = sequences.ordered(range(len(sequences))), []
    for inputs, targets, positions, mask, length in zip(*batch, strict=True):
        parts = np.split(np.stack([inputs, targets, mask])[:, :length], np.flatnonzero(positions[:length] == 0)[1:], 1)
        examples += [np.pad(part, ((0, 0), (0, 48 - part.shape[1]))) for part in parts]
    inputs, targets, mask = np.stack(examples, axis=1).astype(np.int32)
    logits = jax.jit(other.logits)(weights, inputs, mask.argmax(1) + 1)
    losses = -np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), targets[..., None], -1)[..., 0] * mask
    n_bytes = model.loaded.tokenizer.byte_counts[targets] * mask
    assert len(examples) > len(sequences) and sum(part.tokens > 0 for part in score.by_position.values()) > 1
    for span, part in score.by_position.items():
        assert (part.tokens, part.bytes) == (mask[:, span].sum(), n_bytes[:, span].sum())
        assert part.total_loss == pytest.approx(losses[:, span].sum(), rel=1e-4, abs=1e-6)


def test_a_long_sequence_needs_no_full_logits_and_little_more_memory_by_position(run, model, tmp_path):
    length, vocab_size = 32_768, 8192
    other = tiny_model("hybrid", vocab_size, NO_TABLE).with_max_len(length)
    sequences, mesh = packed_pairs(run, model, other, length, tmp_path), make_mesh(devices=jax.devices()[:1])
    needed = []
    for by_position in (False, True):
        (evaluator := Evaluator(other, sequences, mesh, 1, by_position=by_position)).compile(other.weight_shapes())
        needed.append(evaluator._compiled.memory_analysis().temp_size_in_bytes)
    assert needed[1] < min(1.5 * needed[0], 4 * length * vocab_size / 8)


def test_the_command_packs_to_a_longer_length_and_leaves_the_losses_for_the_report(run, tmp_path, capsys):
    (val := tmp_path / "long.jsonl").write_text(json.dumps(LONG[0]) + "\n")
    command = ["evaluate", "-dir", str(run), "-val", str(val), "-max_length", "100"]
    assert main([*command, "-json"]) == 0
    whole = json.loads(capsys.readouterr().out)
    assert main([*command, "-by_position", "-json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    ranges = figures.pop("by_position")
    assert figures == pytest.approx(whole | {"max_length": 100}, rel=1e-5)
    assert (ranges[-1]["start"], ranges[-1]["end"]) == (64, 100)
    assert sum(part["tokens"] for part in ranges) == whole["tokens"]
    assert main(["report", str(run), "-out", str(tmp_path / "r.html"), "-json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"][0]["by_position"] == ranges


def test_answers_see_as_much_as_max_length_allows(run, model, capsys):
    pair = [("Tell me. " * 30, "It is 1")]
    model.evaluate(pair, answers=True)
    assert "did not fit" in capsys.readouterr().err
    reloom.load(run, max_length=512).evaluate(pair, answers=True)
    assert not {"fit", "Cut"} & set(capsys.readouterr().err.split())


def test_a_position_table_allows_shorter_sequences_only():
    table = reloom.load(reloom.resources.ROOT / "tests" / "fixtures" / "version_1" / "bundle")
    with pytest.raises(UserError, match=r"max_length=4096 is more than .* position table"):
        table.evaluate(LONG, max_length=4096)
    before = sorted(files.names_in(files.locate(table.path)))
    assert table.evaluate(LONG, max_length=16, by_position=True)["by_position"][-1]["end"] == 16
    assert sorted(files.names_in(files.locate(table.path))) == before


def test_a_folder_that_cannot_take_the_file_is_still_evaluated_and_drawn(run, model, tmp_path, monkeypatch, capsys):
    (run / "by_position.json").write_text("mine")
    assert main(["report", str(run), "-by_position", "-out", str(tmp_path / "r.html"), "-json"]) == 0
    ranges = json.loads(capsys.readouterr().out)["runs"][0]["by_position"]
    assert (run / "by_position.json").read_text() == "mine"
    (run / "by_position.json").unlink()

    def refuse(path, content):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(files, "write_atomically", refuse)
    assert main(["evaluate", "-dir", str(run), "-by_position"]) == 0
    printed = capsys.readouterr()
    assert f"{ranges[-1]['loss']:.4f}" in printed.out.splitlines()[-1] and "Read-only" in printed.err
