import inspect
import itertools
import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from reloom import resources
from reloom.compat import tl, trax
from tests.store.test_fixtures import RECORDED

WITHOUT_TENSORFLOW = """
import contextlib, io, pathlib, sys, warnings
import gin, numpy, reloom
from reloom.cli.main import main
from tests.runs import tiny_arguments, train_tiny

root = pathlib.Path(sys.argv[1])
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as log:
    older = ["import trax.models", "import trax.supervised.inputs", "batcher.id_to_mask = 0", "sizes.n_layers = 1"]
    older += ["train.optimizer = @trax.optimizers.Adam", "train.lr_schedule = @MultifactorSchedule"]
    for steps in (1, 2):
        train_tiny(root / "run", "trax_transformer", "-steps", steps, gin="\\n".join(older))
    assert main(tiny_arguments(root / "misspelt", gin="Adamm.b1 = 0.5")) == 2
assert "Resuming from step 1" in log.getvalue() and "nothing named Adamm" in log.getvalue()
reloom.load("tests/fixtures/version_1/bundle")
flags = ["-prompt", "What follows 7?", "-temperature", "0", "-json"]
assert main(["chat", "-dir", "tests/fixtures/version_1/chat_run", *flags]) == 0
import reloom.serving.server
slow = {"tensorflow", "keras", "gym", "matplotlib", "tensorflow_text", "tensorflow_datasets"}
assert not (loaded := {*slow, "reloom.compat.jax_clusters"} & set(sys.modules)), loaded
assert reloom.sweep and "tensorflow" not in sys.modules

# What Trax does with those libraries still works.
import trax

gin.finalize()
layer = trax.layers.Dense(3)
layer.init(trax.shapes.signature(numpy.ones(2)))
warnings.filterwarnings("ignore", "GzipFile was opened")  # Python says so of Trax itself.
layer.save_to_file(f"{root}/model.pkl.gz")
assert trax.data.tokenizer.encode("Hi, you") == ["Hi", ", ", "you"]
import keras, tensorflow

assert issubclass(trax.AsKeras, keras.layers.Layer)
assert trax.jaxboard.plt.figure.__module__ == "matplotlib.pyplot"
assert trax.shapes.signature(tensorflow.ones(3)).as_tuple() == ((3,), numpy.float32)
assert tensorflow.config.get_visible_devices("GPU") == []
"""


@pytest.mark.integration
def test_training_and_inference_import_no_tensorflow_and_trax_still_loads_it_silently(tmp_path):
    unset = "TF_CPP_MIN_LOG_LEVEL", "XLA_FLAGS", "JAX_NUM_CPU_DEVICES"
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=resources.ROOT)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert json.loads(done.stdout)["completions"][0]["tokens"] == RECORDED["version_1/chat_run"]["generate"][0]


@pytest.mark.parametrize("backend", ["jax", "numpy", "tensorflow-numpy"])
def test_every_backend_still_computes(backend):
    with trax.fastmath.use_backend(backend):
        assert trax.fastmath.backend_name() == backend
        assert float(trax.fastmath.logsumexp(np.zeros(4, np.float32))) == pytest.approx(np.log(4))


def test_a_backend_is_chosen_for_one_thread_only():
    with trax.fastmath.use_backend(trax.fastmath.Backend.NUMPY), ThreadPoolExecutor() as pool:
        assert type(trax.fastmath.numpy.ones(2)) is np.ndarray
        assert pool.submit(trax.fastmath.backend_name).result() == "jax"
    assert trax.fastmath.backend_name() == "jax"


def test_shape_checks_still_name_their_caller():
    assert "test_compat.py" in tl.AssertShape("ab")._message
    assert inspect.stack.__module__ == "inspect"


def test_cond_takes_an_operand_for_each_branch():
    branches = {"true_operand": 1.0, "true_fun": lambda x: x + 1, "false_operand": 5.0, "false_fun": lambda x: -x}
    assert [trax.fastmath.cond(pred=choice, **branches) for choice in (True, False)] == [2, -5]
    assert trax.fastmath.cond(False, *branches.values()) == -5


def test_stop_gradient_keeps_integers_as_they_are():
    assert jax.jit(lambda x: x.reshape(trax.fastmath.stop_gradient(2), -1))(np.ones(6)).shape == (2, 3)


def test_trees_with_arrays_unflatten_around_placeholders():
    tree, rest = trax.fastmath.tree_unflatten([1, 2], (np.zeros(3), (), None), copy_from_tree=[None, ()])
    assert (tree, rest) == ((1, (), None), [2])


def test_a_stock_loop_starts_without_a_warning_about_hosts(monkeypatch):
    monkeypatch.setattr(trax.fastmath, "local_device_count", lambda: 1)
    batch = np.ones((4, 2), np.float32)
    task = trax.supervised.training.TrainTask(itertools.repeat((batch,) * 3), tl.L2Loss(), trax.optimizers.SGD(0.1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has been renamed")
        assert trax.supervised.training.Loop(tl.Serial(tl.Dense(2)), task).is_chief
