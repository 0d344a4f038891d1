"""A bundle's config may describe a model, and do nothing else. Each attempt here would only create a marker file."""

import pathlib
import sys

import gin
import pytest

import reloom
from reloom.config.statements import parse_saved
from reloom.errors import UserError
from reloom.models.resolving import model_from
from reloom.store.bundle import read_bundle, write_bundle
from reloom.store.loading import load_model
from reloom.store.stored import StoredWeights
from tests.formats.samples import export, refusal, tiny_bundle

BLOCK_MODULE = """
import pathlib

import gin
from trax import layers as tl

pathlib.Path(__file__).with_name("marker").touch()


@gin.configurable
def MarkingBlock(d_model=16):
    return tl.Residual(tl.LayerNorm(), tl.Dense(d_model), tl.Relu())
"""


@gin.configurable(module="untrusted_bundle_tests")
def leave_marker(path="marker", **_):
    pathlib.Path(path).touch()
    return 16


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return read_bundle(tiny_bundle(tmp_path_factory.mktemp("honest") / "bundle"))


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "marking.py").write_text("import pathlib\npathlib.Path('marker').touch()\n")
    (tmp_path / "included.gin").write_text("import marking\n")
    yield tmp_path / "marker"
    sys.modules.pop("marking", None)


def bundle_with(stored, lines):
    write_bundle("bundle", StoredWeights(stored.weights, stored.template, stored.settings + parse_saved(lines)))
    return "bundle"


@pytest.mark.parametrize(
    "lines",
    [
        "import marking",
        "import marking as trax",
        "from marking import reloom",
        "from __gin__ import dynamic_registration",
        "include 'included.gin'",
        "sizes.d_model = @leave_marker()",
        "reloom.sizes.d_model = @scope/leave_marker()",
        "sizes:\n  d_model = @leave_marker()",
        "width = @leave_marker()\nsizes.d_model = %width",
        "sizes.d_model = @width/gin.macro()\nwidth/gin.macro.value = @leave_marker()",
        "sizes.d_model = @one/gin.singleton()\none/gin.singleton.constructor = @leave_marker",
        "run.model = @leave_marker",
        "reloom.run.model = @leave_marker",
        "data.max_length = @leave_marker()",
        "run.model = @Decoder\nDecoder.blocks = [@GPT2Block, ({'key': @leave_marker()},)]",
        "run.model = @Decoder\nDecoder.blocks = {@leave_marker(): 1}",
        "run.model = @trax.models.TransformerLM\ntrax.layers.Dense.kernel_initializer = @InitializerFromFile()",
        "run.model = @trax.models.BERT",
        "run.model = @trax.supervised.trainer_lib.train",
    ],
)
def test_a_config_that_reaches_beyond_model_code_is_refused(lines, stored, marker):
    with pytest.raises(UserError):
        load_model(bundle_with(stored, lines))
    assert not marker.exists()


@pytest.mark.parametrize(
    "lines",
    [
        "import trax.models.research.predict_terraformer",  # A script, which Trax ships among its models.
        "run.optimizer = @leave_marker()",
        "reloom.run.schedule = None\ndata.train = @leave_marker()",
        "AdamW.weight_decay = @leave_marker()",
        "recompute.mlp = '\\nimport marking'",
    ],
)
def test_what_does_not_describe_the_model_is_never_run(lines, stored, marker):
    assert load_model(bundle_with(stored, lines)).model.name == "GPT2"
    assert not marker.exists() and "trax.models.research.predict_terraformer" not in sys.modules


@pytest.mark.parametrize("lines", ["import marking", "sizes.d_model = @leave_marker()"])
def test_the_markers_do_appear_with_trust(lines, stored, marker):
    model_from((stored.settings + parse_saved(lines)).model_part(), stored.tokenizer.vocab_size)
    assert marker.exists()


@pytest.mark.parametrize(
    "words", ["export -dir", "generate -prompt a -dir", "evaluate -val included.gin -dir", "train -init_from"]
)
def test_every_command_asks_for_the_flag(words, stored, marker, capsys):
    assert "-trust_code" in refusal(capsys, *words.split(), bundle_with(stored, "import marking"))
    assert not marker.exists()


def test_a_users_own_block_exports_with_trust_and_without_a_cache(marker, tmp_path, capsys):
    (tmp_path / "marking_block.py").write_text(BLOCK_MODULE)
    lines = "import marking_block\nDecoder.blocks = [@MarkingBlock]\nsizes.n_layers = 1\n"
    source = tiny_bundle(tmp_path / "own", "hybrid", extra=lines)
    export(source, "bundle", "copy", "-trust_code")
    assert "-trust_code" in capsys.readouterr().err
    assert export(source, "stablehlo", "portable", "-trust_code")["largest_logit_difference"] < 1e-5


def test_a_stray_run_record_does_not_make_a_bundle_trusted(stored, marker):
    pathlib.Path(bundle_with(stored, "import marking"), "run.json").write_text("{}")
    with pytest.raises(UserError, match="trust_code"):
        reloom.train("tuned", init_from="bundle", dry_run=True)
    assert not marker.exists()
