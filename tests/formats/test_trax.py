"""Checkpoints written by Trax itself, imported and compared with Trax itself."""

import functools
import gzip
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sentencepiece

import reloom
from reloom.compat import tl, trax
from reloom.errors import UserError
from reloom.formats.trax import adapt_tokenizer, read_checkpoint
from reloom.store.loading import load_model
from tests.formats.samples import command, foreign_model, refusal

pytestmark = pytest.mark.integration

VOCAB, LENGTH = 64, 32
ROW = trax.shapes.ShapeDtype((1, LENGTH), np.int32)
SIZES = {"vocab_size": VOCAB, "d_model": 16, "d_ff": 24, "n_layers": 1, "n_heads": 2, "max_len": LENGTH}
AXIAL = {"pos_axial_shape": (4, 8), "pos_d_axial_embs": (4, 12)}
OLD_PROJECT = """
import t5.data
import trax.models
import trax.supervised.inputs
import trax.supervised.trainer_lib
batch_fn.batch_size_per_device = 8
multifactor.constant = 0.01
Adam.b1 = 0.86
train.inputs = @my_inputs
train.model = @trax.models.ReformerLM
ReformerLM.axial_pos_shape = (4, 8)
ReformerLM.d_axial_pos_embs = (4, 12)
"""


@functools.cache
def stock_model(name="TransformerLM", **options):
    model = getattr(trax.models, name)(**SIZES, **options, mode="eval")
    shapes, state = model.weights_and_state_signature(ROW, unsafe=True)
    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda w: 0.4 * random.standard_normal(w.shape, np.float32), shapes)
    model.weights, model.state = weights, jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), state)
    return model


def project(folder, name="TransformerLM", gin="", **sizes):
    """The gin file and the tokenizer, which has four pieces fewer than the model has ids."""
    folder.mkdir(exist_ok=True)
    (folder / "bpe.model").write_bytes(foreign_model())
    (folder / "config.gin").write_text(gin + "".join(f"{name}.{k} = {v}\n" for k, v in (SIZES | sizes).items()))
    return folder / "model.pkl.gz"


def compiled(model):
    forward = jax.jit(lambda row: model.pure_fn(row, model.weights, model.state, jax.random.PRNGKey(0))[0])
    return tl.Fn("Compiled", lambda row: forward(row))


def stock_logits(model, ids):
    row = np.zeros((1, LENGTH), np.int32)
    row[0, : len(ids)] = ids
    return np.asarray(compiled(model)(row))[0, : len(ids) + 1]


def assert_same_logits(bundle, model):
    loaded, ids = load_model(bundle), [5, 63, 1, 20, 33, 2, 0, 41]
    logits = jax.jit(loaded.model.logits)(loaded.weights, np.int32([[loaded.tokenizer.special.start, *ids]]))[0]
    expected = stock_logits(model, ids)
    np.testing.assert_allclose(logits[:, :VOCAB], expected, atol=1e-5)
    np.testing.assert_allclose(jax.nn.log_softmax(logits)[:, :VOCAB], jax.nn.log_softmax(expected), atol=1e-5)


def test_a_checkpoint_of_traxs_loop_gives_traxs_logits_and_greedy_text(tmp_path, monkeypatch):
    for name in ("local_device_count", "global_device_count"):  # Trax's own trainer no longer runs on several.
        monkeypatch.setattr(trax.fastmath, name, lambda: 1)
    checkpoint = project(tmp_path / "old")
    pieces = sentencepiece.SentencePieceProcessor(model_proto=foreign_model())
    ids = [*pieces.encode("the weaver wove quick threads"), pieces.eos_id()]
    rows = np.int32([ids + [0] * (LENGTH - len(ids))])
    training = trax.supervised.training
    task = training.TrainTask(
        iter(lambda: (rows, rows, np.float32(rows > 0)), None),
        tl.WeightedCategoryCrossEntropy(),
        trax.optimizers.Adam(0.02),
        n_steps_per_checkpoint=40,
    )
    sizes = SIZES | {"dropout": 0.0}
    trained = trax.models.TransformerLM(**sizes)
    training.Loop(trained, task, output_dir=tmp_path / "loop", n_devices=1, random_seed=0).run(40)
    for name in ("model.pkl.gz", "model.weights.npy.gz"):
        (tmp_path / "loop" / name).rename(checkpoint.with_name(name))

    result = command("import", "-from", checkpoint.parent, "-dir", tmp_path / "new")
    assert (result["step"], result["kind"]) == (40, "text")
    model = trax.models.TransformerLM(**sizes, mode="eval")
    model.init_from_file(str(checkpoint))
    assert_same_logits(tmp_path / "new", model)
    prompt = np.int32([pieces.encode("the weaver")])
    settings = {"temperature": 0.0, "eos_id": pieces.eos_id(), "eval_mode": True, "eval_min_length": LENGTH}
    fast = compiled(model)
    written = trax.supervised.decoding.autoregressive_sample(fast, prompt, accelerate=False, **settings)[0].tolist()
    completion = reloom.load(tmp_path / "new").generate("the weaver", temperature=0)
    assert [*completion.tokens, pieces.eos_id()] == written
    assert (completion.text, completion.finish_reason) == (" wove quick threads", "stop")


@pytest.mark.parametrize(
    ("gin", "options"),
    [(OLD_PROJECT, AXIAL | {"pos_type": "axial"}), ("".join(f"ReformerLM.{k} = {v}\n" for k, v in AXIAL.items()), {})],
    ids=["an older project", "an axial shape that Trax ignored"],
)
@pytest.mark.exhaustive
def test_a_reformer_with_inline_weights(gin, options, tmp_path):
    model, checkpoint = stock_model("ReformerLM", **options), project(tmp_path / "old", "ReformerLM", gin)
    model.save_to_file(str(checkpoint), input_signature=ROW)
    flags = ["-config", checkpoint.with_name("config.gin"), "-tokenizer", checkpoint.with_name("bpe.model")]
    command("import", "-from", checkpoint, "-dir", tmp_path / "new", *flags)
    assert_same_logits(tmp_path / "new", model)


def test_a_separator_makes_a_model_of_pairs(tmp_path):
    model, checkpoint = stock_model(), project(tmp_path / "old")
    model.save_to_file(str(checkpoint))
    command("import", "-from", checkpoint, "-dir", tmp_path / "new", "-separator_id", 0, "-end_id", 1)
    loaded = load_model(tmp_path / "new")
    special = loaded.tokenizer.special
    logits = jax.jit(loaded.model.logits)(loaded.weights, np.int32([[special.start, 7, 9, special.sep]]))
    expected = stock_logits(model, [7, 9, 0])
    np.testing.assert_allclose(logits[0, :, :VOCAB], expected, atol=1e-5)
    assert (loaded.kind, special.end) == ("pairs", 1)


def test_pieces_that_a_prompt_could_spell_in_trax_keep_their_ids(tmp_path):
    content = foreign_model(user_defined_symbols=["<pad>", "<start>", "<end>", "/n"])
    (tmp_path / "bpe.model").write_bytes(content)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=content)
    tokenizer = adapt_tokenizer(tmp_path / "bpe.model", VOCAB, None, {"/n": "\n"})
    assert tokenizer.encode("<start> the\nweaver") == pieces.encode("<start> the/nweaver")
    assert tokenizer.special.end == pieces.piece_to_id("<end>")


@pytest.mark.parametrize("protocol", [3, 5])
@pytest.mark.parametrize("make", [np.asarray, np.asfortranarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_arrays_of_every_kind_are_read(protocol, make, dtype, tmp_path):
    values = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
    content = {"flat_weights": [make(values.astype(dtype))], "step": 3, "history": trax.supervised.history.History()}
    content["history"].append("train", "loss", 1, np.float32(2))
    (tmp_path / "model.pkl.gz").write_bytes(gzip.compress(pickle.dumps(content, protocol)))
    (array,), step = read_checkpoint(tmp_path / "model.pkl.gz")
    assert (array.dtype, array.tolist(), step) == (np.float32, values.tolist(), 3)


def test_separate_weights_may_be_bfloat16_and_must_be_whole(tmp_path):
    checkpoint, weights = tmp_path / "model.pkl.gz", tmp_path / "model.weights.npy.gz"
    checkpoint.write_bytes(gzip.compress(pickle.dumps({"flat_weights": 2})))
    with pytest.raises(UserError, match=r"model\.weights\.npy\.gz, which is missing"):
        read_checkpoint(checkpoint)
    values = np.linspace(-3, 3, 500).astype(jnp.bfloat16)
    tl.np_to_file([values.view(np.uint16), np.ones(9, np.float32)], str(weights), 2)
    assert [array.tolist() for array in read_checkpoint(checkpoint)[0]] == [values.tolist(), [1] * 9]
    weights.write_bytes(weights.read_bytes()[:-30])
    with pytest.raises(UserError, match=r"model\.weights\.npy\.gz is damaged"):
        read_checkpoint(checkpoint)


def test_the_shards_of_trax_1_3_7_are_read_in_order_and_must_be_whole(tmp_path):
    checkpoint, shards = tmp_path / "model.pkl.gz", [tmp_path / f"model.pkl.gz.shard{n}" for n in range(2)]
    checkpoint.write_bytes(gzip.compress(pickle.dumps({"flat_weights": 2, "version_timestamp": "Oct-28-2020"})))
    halves = np.float32([0.5, -1.5]).astype(jnp.bfloat16)
    parts = [[np.float32([1, 2]), (halves.view(np.uint16), "bfloat16")], [np.float32([3])]]
    for shard, part in zip(shards, parts, strict=True):
        with pytest.raises(UserError, match=f"{shard.name}, which is missing"):
            read_checkpoint(checkpoint)
        shard.write_bytes(pickle.dumps(part, pickle.HIGHEST_PROTOCOL))
    assert [array.tolist() for array in read_checkpoint(checkpoint)[0]] == [[1, 2], [0.5, -1.5], [3]]
    shards[1].write_bytes(shards[1].read_bytes()[:-9])
    with pytest.raises(UserError, match="shard1 is damaged"):
        read_checkpoint(checkpoint)
    shards[1].write_bytes(pickle.dumps([MakesAFolder(str(tmp_path / "made"))]))
    with pytest.raises(UserError, match="no part of a Trax checkpoint"):
        read_checkpoint(checkpoint)
    assert not (tmp_path / "made").exists()


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("wrap", [lambda call: call, lambda call: np.array([call], object)])
def test_a_pickle_calls_nothing(wrap, tmp_path, capsys):
    checkpoint, marker = project(tmp_path), tmp_path / "marker"
    checkpoint.write_bytes(gzip.compress(pickle.dumps({"flat_weights": [wrap(MakesAFolder(marker))]})))
    assert "mkdir" in refusal(capsys, "import", "-from", checkpoint, "-dir", tmp_path / "new")
    assert not marker.exists()


def test_the_gin_file_imports_nothing_without_trust(tmp_path, capsys):
    checkpoint = project(tmp_path / "old", gin="import old_project_code\n")
    stock_model().save_to_file(str(checkpoint))
    checkpoint.with_name("old_project_code.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    command("import", "-from", checkpoint, "-dir", tmp_path / "new")
    assert "-trust_code" in capsys.readouterr().err and not (tmp_path / "marker").exists()
    command("import", "-from", checkpoint, "-dir", tmp_path / "new", "-trust_code")
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-gin", "TransformerLM.d_ff = 32"], "stored float32[16, 24], expected float32[16, 32]"),
        (["-gin", "TransformerLM.n_layers = 2"], "do not fit"),
        (["-gin", "TransformerLM.n_layers = 0"], "do not fit"),
        (["-gin", "train.model = @GPT2"], "Reloom's own model"),
        (["-tokenizer", "large.model"], "has embeddings for 64"),
        (["-tokenizer", "config.gin"], "not a SentencePiece model"),
        (["-config", "absent.gin"], "-config"),
        (["-end_id", "0"], "-end_id 0"),
        (["-separator_id", "64"], "-separator_id"),
        (["-from", "bpe.model"], "not a Trax checkpoint"),
        (["-from", "absent/model.pkl.gz"], "does not exist"),
        (["-dir", "."], "not an earlier bundle"),
    ],
)
def test_what_does_not_fit_is_refused(flags, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock_model().save_to_file(str(project(tmp_path)))
    (tmp_path / "large.model").write_bytes(foreign_model(vocab_size=80))
    assert cause in refusal(capsys, "import", "-from", "model.pkl.gz", "-dir", "new", *flags)
    assert not (tmp_path / "new").exists()
