import gin
import pytest

from reloom import resources
from reloom.cli.main import main
from reloom.config import statements
from reloom.config.layering import load_config
from reloom.models.resolving import build_saved_model
from reloom.parallel.sharding import make_mesh
from reloom.training.finetuning import with_model_of
from reloom.training.plan import make_plan
from tests.runs import tiny_arguments
from tests.tiny import tiny_config


def plan_of(file, *bindings):
    import jax

    return make_plan(load_config(file, bindings), 300, make_mesh(devices=jax.devices()[:1]))


def test_the_last_of_file_gin_and_flags_wins(tmp_path):
    (tmp_path / "a.gin").write_text("\ufeffn = 1\r\nrun.steps = %n\r\nrun.seed = 1\r\nrun.batch_size = 1\r\n", "utf-8")
    config = load_config(tmp_path / "a.gin", ["n = 5", "run.seed = 2", "run.batch_size = 2"], {"run.batch_size": 3})
    assert config.values_of("run") == {"steps": 5, "seed": 2, "batch_size": 3}


def test_a_local_config_replaces_the_packaged_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert repr(load_config(None).values_of("run")["model"]) == "@FastReformer"
    assert load_config(None, flags={"run.init_from": "old"}).find("run.model") is None
    (tmp_path / "config.gin").write_text("run.model = @GPT2")
    assert repr(load_config(None).values_of("run")["model"]) == "@GPT2"


@pytest.mark.parametrize("preset", sorted(set(statements.preset_names()) - {"finetune", "lora"}))
def test_every_preset_builds_and_its_saved_config_rebuilds_it(preset):
    plan = plan_of(preset)
    assert plan.ignored == ()
    assert build_saved_model(plan.config_text, 300, trusted=False).weight_shapes() == plan.model.weight_shapes()


@pytest.mark.parametrize(
    ("model", "ignored"),
    [
        ("ReLM", {"sizes.n_heads", "sizes.d_ff"}),
        ("GPT2", set()),
        ("Decoder", set()),
        ("EncoderDecoder", set()),
        ("trax.models.ReformerLM", set()),
    ],
)
def test_one_line_swaps_the_model(model, ignored):
    plan = plan_of(resources.DEFAULT_CONFIG, f"run.model = @{model}", "LSHBlock.n_hashes = 3")
    assert plan.model.name == model.rpartition(".")[2]
    assert {binding.key for binding in plan.ignored} == {"LSHBlock.n_hashes", *ignored}
    assert (300 if "trax" in model else 384, 128) in [weight.shape for weight in plan.model.weight_shapes().values()]


def test_the_saved_config_spells_out_defaults_and_reads_back_the_same(tmp_path):
    plan = plan_of("hybrid", "Decoder.blocks = [@ReLMBlock, @wide/LocalBlock]", "wide/LocalBlock.window = 7")
    assert {"LoU.gate = 'sigmoid'", "wide/LocalBlock.window = 7", "Muon.momentum = 0.95"} <= set(
        plan.config_text.splitlines()
    )
    (tmp_path / "saved.gin").write_text(plan.config_text)
    again = plan_of(tmp_path / "saved.gin")
    assert (again.bindings, again.ignored) == (plan.bindings, ())


def test_an_older_file_keeps_the_warm_up_of_trax_and_gets_room_for_bytes(tmp_path, capsys):
    (tmp_path / "old.gin").write_text("train.model = @TransformerLM\nTransformerLM.vocab_size = 258\n")
    plan = plan_of(tmp_path / "old.gin", "sizes.n_layers = 1")
    assert (plan.bindings["tokenizer.vocab_size"], plan.ignored) == ("262", ())
    assert "from 258 to 262" in capsys.readouterr().err
    assert plan.schedule(1000)(100) == pytest.approx(0.1 * 100 / 400 / 400**0.5)
    assert plan_of(tmp_path / "old.gin", "sizes.n_layers = 1", "run.schedule = @warmup_linear").ignored == ()


def test_a_stock_model_keeps_its_positions_when_fine_tuned_on_shorter_rows(tmp_path):
    (tmp_path / "source.gin").write_text(tiny_config("trax_transformer", "sizes.n_layers = 1"))
    source = plan_of(tmp_path / "source.gin")
    config = load_config("finetune", [], {"run.init_from": "source", "data.max_length": 16})
    tuned = make_plan(with_model_of(config, source.config_text, trusted=False), 300)
    (tmp_path / "saved.gin").write_text(tuned.config_text)
    for plan in (tuned, plan_of(tmp_path / "saved.gin")):
        assert (plan.max_length, plan.model.weight_shapes()) == (16, source.model.weight_shapes())


def test_the_callers_own_gin_bindings_survive():
    gin.bind_parameter("sizes.d_model", 7)
    try:
        assert plan_of("gpt2").bindings["sizes.d_model"] == "128"
        assert gin.query_parameter("sizes.d_model") == 7
    finally:
        gin.clear_config()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-gin", "run.stpes = 3"], "Did you mean run.steps?"),
        (["-gin", "data.max_lenght = 3"], "Did you mean data.max_length?"),
        (["-gin", "szies.d_model = 3"], "Did you mean sizes?"),
        (["-gin", "run.model = @GTP2"], "Did you mean GPT2?"),
        (["-gin", "run.model = GPT2"], "an @ before"),
        (["-gin", "run.model = 'GPT2'"], "without quotes"),
        (["-gin", "run.model = @GPT2()"], "without brackets"),
        (["-gin", "block.rotary = 'False'"], "True or False, without quotes"),
        (["-gin", "block.rotary = true"], "not a Python literal"),
        (["-gin", "Adam.eps = '1e-9'"], "a number, without quotes"),
        (["-gin", "AdamW.eps = None"], "cannot be None"),
        (["-gin", "warmup_linear.floor = -1"], "from 0 to 1"),
        (["-gin", "run.init_skip = 3"], "not a list of patterns"),
        (["-gin", "run.model = @AdamW"], "cannot build AdamW"),
        (["-gin", "run.optimizer = @GPT2"], "not an optimizer"),
        (["-gin", "run.steps = %missing"], "macro %missing has no value"),
        (["-gin", "import no_such_module"], "cannot import no_such_module"),
        (["-gin", "sizes.n_heads = 3"], "does not divide"),
        (["-gin", "sizes.d_model = 0"], "sizes.d_model = 0 is impossible"),
        (["-gin", "sizes.dropout = 1.0"], "sizes.dropout"),
        (["-gin", "FastReformer.axial_shape = (2, 3)"], "holds 6 positions"),
        (["-gin", "FastReformer.axial_depths = (2, 3)"], "add up"),
        (["-gin", "FastReformer.attention = ['hash']"], "'local', 'lsh', 'full'"),
        (["-gin", "LSHBlock.n_buckets = 3"], "even"),
        (["-gin", "FastReformer.max_len = 8"], "Lower -max_length"),
        (
            ["-gin", "run.model = @Decoder", "-gin", "Decoder.reversible = True", "-gin", "LoU.wiring = 'published'"],
            "cannot be reversed",
        ),
        (["-gin", "mesh.tensor = 3"], "[1, 2, 4]"),
        (["-batch_size", "6"], "-batch_size 4 or 8"),
        (["-steps", "0"], "run.steps"),
        (["-config", "reformr"], "The presets are"),
        (["-train", "absent.txt"], "absent.txt"),
    ],
)
def test_a_mistake_gives_one_message_before_any_compiling(tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.setattr("reloom.training.job.Loop", None)
    assert main(tiny_arguments(tmp_path / "run", "reformer", *flags)) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert printed.count("Error") == 1 and "In call to configurable" not in printed


def test_a_fault_in_an_imported_module_is_named(tmp_path, capsys):
    (tmp_path / "faulty_block.py").write_text("def block(:")
    assert main(tiny_arguments(tmp_path / "run", gin="import faulty_block")) == 2
    assert "importing faulty_block failed: SyntaxError" in capsys.readouterr().err


def test_a_misspelt_flag_gets_the_nearest_one(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--max-length", "64"])
    assert capsys.readouterr().err.endswith("Did you mean -max_length?\n")
