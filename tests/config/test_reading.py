import contextlib
import dataclasses

import gin
import jax
import pytest

from reloom import resources
from reloom.cli.main import main
from reloom.config import statements
from reloom.config.layering import draft, load_config, local_edits
from reloom.config.trust import confined
from reloom.errors import UserError
from reloom.models.resolving import model_from
from reloom.store.stored import StoredWeights
from reloom.training.finetuning import starting_from
from reloom.training.leaks import require_sound
from reloom.training.plan import make_plan, mesh_for
from reloom.training.resolving import resolve, spell_out
from tests.runs import tiny_arguments
from tests.store.samples import template
from tests.tiny import lively_weights, tiny_config


def resolved(file, *bindings):
    return resolve(load_config(file, bindings), devices=jax.devices()[:1])


def plan_for(spec):
    return make_plan(spec, 300, mesh_for(spec.mesh, jax.devices()[:1]))


def settings(*arguments, **flags):
    return draft(load_config(*arguments, **flags)).spec.settings


def fine_tune_of(source, max_length):
    stored = StoredWeights(
        lively_weights(source.model), template(), source.spec.settings.model_part(), 0, source.model.config
    )
    given = load_config("finetune", [], {"run.init_from": "source", "data.max_length": max_length})
    return plan_for(spell_out(starting_from(draft(given).spec, stored)[0]).spec)


def test_the_last_of_file_gin_and_flags_wins(tmp_path):
    (tmp_path / "a.gin").write_text("\ufeffn = 1\r\nrun.steps = %n\r\nrun.seed = 1\r\nrun.batch_size = 1\r\n", "utf-8")
    config = settings(tmp_path / "a.gin", ["n = 5", "run.seed = 2", "run.batch_size = 2"], {"run.batch_size": 3})
    assert config.values_of("run") == {"steps": 5, "seed": 2, "batch_size": 3}


def test_a_local_config_replaces_the_packaged_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert repr(settings(None).values_of("run")["model"]) == "@FastReformer"
    assert settings(None, flags={"run.init_from": "old"}).find("run.model") is None
    (tmp_path / "config.gin").write_text("run.model = @GPT2")
    assert repr(settings(None).values_of("run")["model"]) == "@GPT2"


@pytest.mark.parametrize("preset", sorted(set(statements.preset_names()) - {"facts", "finetune", "lora"}))
def test_every_preset_builds_and_its_saved_config_rebuilds_it(preset):
    spec = resolved(preset).spec
    rebuilt, _ = model_from(confined(statements.parse_saved(spec.settings.text()).model_part()), 300)
    assert rebuilt.weight_shapes() == plan_for(spec).model.weight_shapes()
    as_own = load_config(preset)._replace(file=statements.parse_saved(statements.read(preset).text()))
    assert resolve(as_own, devices=jax.devices()[:1]).ignored == ()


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
    run = resolved(resources.DEFAULT_CONFIG, f"run.model = @{model}", "LSHBlock.n_hashes = 3")
    plan = plan_for(run.spec)
    assert plan.model.name == model.rpartition(".")[2]
    assert {binding.key for binding in run.ignored} == {"LSHBlock.n_hashes", *ignored}
    assert (300 if "trax" in model else 384, 128) in [weight.shape for weight in plan.model.weight_shapes().values()]


def test_the_saved_config_spells_out_defaults_and_reads_back_the_same(tmp_path):
    spec = resolved("hybrid", "Decoder.blocks = [@ReLMBlock, @wide/LocalBlock]", "wide/LocalBlock.window = 7").spec
    text = spec.settings.text()
    assert {"LoU.gate = 'sigmoid'", "wide/LocalBlock.window = 7", "Muon.momentum = 0.95"} <= set(text.splitlines())
    (tmp_path / "saved.gin").write_text(text)
    again = resolved(tmp_path / "saved.gin")
    assert (again.spec.settings.by_key(), again.ignored) == (spec.settings.by_key(), ())


def test_each_value_knows_its_origin_and_keeps_it_as_json():
    spec = resolved("gpt2", "run.seed = 3").spec
    for one in (spec, type(spec).from_json(spec.to_json(), spec.model)):
        origins = [one.settings.find(key).origin for key in ("run.seed", "run.steps", "run.clip_norm")]
        assert (origins, one.presets, one.run) == (["user", "preset", "default"], ("gpt2",), spec.run)


def test_a_run_setting_that_a_constant_gives_is_stored_as_its_value():
    gin.constant("test_reading.STEPS", 7)
    assert resolved("gpt2", "run.steps = %test_reading.STEPS").spec.run.steps == 7


def test_an_older_file_keeps_the_warm_up_of_trax_and_gets_room_for_bytes(tmp_path, capsys):
    (tmp_path / "old.gin").write_text("train.model = @TransformerLM\nTransformerLM.vocab_size = 258\n")
    run = resolved(tmp_path / "old.gin", "sizes.n_layers = 1")
    assert (run.spec.tokenizer.vocab_size, run.ignored) == (262, ())
    assert "from 258 to 262" in capsys.readouterr().err
    assert plan_for(run.spec).schedule(1000)(100) == pytest.approx(0.1 * 100 / 400 / 400**0.5)
    assert resolved(tmp_path / "old.gin", "sizes.n_layers = 1", "run.schedule = @warmup_linear").ignored == ()


def test_a_stock_model_keeps_its_positions_when_fine_tuned_on_shorter_rows(tmp_path):
    (tmp_path / "source.gin").write_text(tiny_config("trax_transformer", "sizes.n_layers = 1"))
    source = plan_for(resolved(tmp_path / "source.gin").spec)
    tuned = fine_tune_of(source, 16)
    (tmp_path / "saved.gin").write_text(tuned.config_text)
    for plan in (tuned, plan_for(spell_out(draft(load_config(tmp_path / "saved.gin")).spec).spec)):
        assert (plan.max_length, plan.model.weight_shapes()) == (16, source.model.weight_shapes())


def test_a_model_with_no_position_table_is_fine_tuned_on_longer_sequences_with_its_buckets():
    source = plan_for(resolved("reformer", "data.max_length = 64").spec)
    assert fine_tune_of(source, 256).model.config == dataclasses.replace(source.model.config, max_len=256)


@pytest.mark.parametrize(("form", "ignored"), [("", ["LSHBlock.n_hashes"]), ("include 'parts/next_values.gin'", [])])
def test_rounds_of_hashing_are_reported_as_ignored_under_late_values(form, ignored, tmp_path):
    (tmp_path / "own.gin").write_text(f"include 'reformer'\n{form}\nLSHBlock.n_hashes = 3")
    assert [binding.key for binding in resolved(tmp_path / "own.gin").ignored] == ignored


def test_other_parts_in_a_clones_default_config_are_not_the_users_edit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    packaged = resources.DEFAULT_CONFIG.read_text()
    earlier = packaged.replace("late_values", "next_values")
    (tmp_path / "config.gin").write_text(earlier)
    saved = draft(load_config(None)).spec
    (tmp_path / "config.gin").write_text(packaged)
    assert local_edits(saved) == {}
    (tmp_path / "config.gin").write_text(f"{earlier}include 'parts/tuned.gin'")
    assert list(local_edits(saved)) == ["include"]


def test_a_line_added_to_the_default_config_wins_over_what_it_includes(tmp_path):
    text = resources.DEFAULT_CONFIG.read_text().replace("sizes.d_ff", "FastReformer.positions = 'axial'\nsizes.d_ff")
    (tmp_path / "config.gin").write_text(text)
    assert settings(tmp_path / "config.gin").find("FastReformer.positions").value == "axial"


@pytest.mark.parametrize(
    ("bindings", "is_refused"),
    [([], False), (["FastReformer.attention = ['full']"], True), (["LSHBlock.late_values = None"], True)],
)
def test_a_model_left_with_no_positions_is_refused(bindings, is_refused):
    def check(*more):
        plan = plan_for(resolved(resources.DEFAULT_CONFIG, *bindings, *more).spec)
        return require_sound(plan.model, plan.max_length)

    with pytest.raises(UserError, match=r"block\.rotary = True") if is_refused else contextlib.nullcontext():
        check()
    assert check("block.rotary = True") == []


def test_the_callers_own_gin_bindings_survive():
    gin.bind_parameter("sizes.d_model", 7)
    try:
        assert resolved("gpt2").spec.settings.by_key()["sizes.d_model"] == 128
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
