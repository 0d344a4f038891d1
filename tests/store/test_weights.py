import pytest

from reloom.errors import UserError
from reloom.store.bundle import write_bundle
from reloom.store.checkpoints import Checkpoints
from reloom.store.loading import read_weights
from tests.store import samples
from tests.store.samples import CONFIG, assert_identical, contents, recorded_folder, state


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Claimed throughout, as during training."""
    folder = recorded_folder(tmp_path_factory.mktemp("run"))
    with folder.claim():
        for step, score in [(9, 2.0), (10, 1.0), (11, None)]:
            samples.save(Checkpoints(folder), step, state(step), {}, score)
        yield folder.path


@pytest.mark.parametrize(("choice", "step"), [("best", 10), ("latest", 11), ("9", 9)])
def test_it_reads_the_chosen_weights_and_writes_nothing(run, choice, step):
    before = contents(run)
    stored = read_weights(run, choice)
    expected = {name.removeprefix("weights."): x for name, x in state(step).items() if name.startswith("weights.")}
    assert_identical(stored.weights, expected)
    assert (stored.step, stored.kind, stored.settings.text()) == (step, "pairs", CONFIG.text())
    assert contents(run) == before


@pytest.mark.parametrize(
    ("choice", "message"), [("12", "It has steps 9, 10, 11"), ("newest", "latest, best or a step")]
)
def test_a_wrong_choice_lists_the_right_ones(run, choice, message):
    with pytest.raises(UserError, match=message):
        read_weights(run, choice)


def test_a_bundle_has_one_step(tmp_path):
    write_bundle(tmp_path, samples.stored(state(0), 5, "text"))
    assert read_weights(tmp_path, "latest").step == read_weights(tmp_path, "5").step == 5
    with pytest.raises(UserError, match="step 5 only"):
        read_weights(tmp_path, "4")


def test_a_folder_without_a_model_says_what_it_is(tmp_path):
    recorded_folder(tmp_path / "started")
    (tmp_path / "trax").mkdir()
    (tmp_path / "trax" / "model.pkl.gz").write_bytes(b"")
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported" / "export.json").write_text("{}")
    cases = {
        "exported": "an export for other programs",
        "absent": "does not exist",
        "started": "no checkpoint yet",
        "trax": "reloom import",
        ".": "no trained model",
    }
    for name, message in cases.items():
        with pytest.raises(UserError, match=message):
            read_weights(tmp_path / name)
