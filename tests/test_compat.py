import inspect
import os
import subprocess
import sys

import jax
import numpy as np

from reloom import resources
from reloom.compat import tl, trax


def test_importing_trax_is_silent_and_leaves_deferred_libraries_usable():
    script = (
        "import sys, jax; from reloom.compat import trax\n"
        "assert not {'keras', 'matplotlib', 'tensorflow_text', 'tensorflow_datasets'} & set(sys.modules)\n"
        "assert trax.data.tokenizer.encode('Hi, you') == ['Hi', ', ', 'you']\n"
        "import keras; assert issubclass(trax.AsKeras, keras.layers.Layer)\n"
        "assert trax.jaxboard.plt.figure.__module__ == 'matplotlib.pyplot'\n"
        "import tensorflow; assert tensorflow.config.get_visible_devices('GPU') == []"
    )
    environment = {**os.environ, "PYTHONPATH": str(resources.ROOT / "src")}
    del environment["TF_CPP_MIN_LOG_LEVEL"]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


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


def test_host_count():
    assert jax.host_count() == 1
