"""The GPU is an empty file, and its plugin a package that fails as the real one does."""

import os
import subprocess
import sys

import jax
import pytest

from reloom import environment
from reloom.cli.main import main
from reloom.errors import UserError
from reloom.parallel import startup
from tests.runs import tiny_arguments
from tests.store.test_fixtures import FIXTURES


@pytest.fixture
def machine(tmp_path, monkeypatch):
    jax.devices()  # Chosen while the tests' own setting holds.
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(environment, "_DEVICES", tmp_path)
    monkeypatch.setattr(environment, "_WSL_DRIVER", tmp_path / "libcuda.so.1")
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "XLA_PY"))})
    monkeypatch.syspath_prepend(tmp_path)
    jax.config.update("jax_platforms", None)
    yield tmp_path
    jax.config.update("jax_platforms", "cpu")


def install_plugin(folder, version):
    (info := folder / f"jax_cuda13_pjrt-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: jax-cuda13-pjrt\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda13 = failing_plugin\n")
    (folder / "failing_plugin.py").write_text("def initialize():\n    raise RuntimeError('Unable to load cuDNN.')\n")


def test_a_gpu_without_its_plugin_stops_training_and_inference(machine, capsys):
    for command in tiny_arguments(machine / "run"), ["chat", "-dir", str(FIXTURES / "version_2" / "bundle")]:
        assert main(command) == 2
        said = capsys.readouterr().err
        assert f"pip install 'jax[cuda12]=={jax.__version__}'" in said and "set JAX_PLATFORMS=cpu" in said
    assert not (machine / "run").exists()


def test_a_plugin_that_an_upgrade_left_behind_is_named(machine):
    install_plugin(machine, "0.7.2")
    with pytest.raises(UserError, match=r"jax-cuda13-pjrt is 0\.7\.2.*jax\[cuda13\]"):
        startup.start_for_inference()


@pytest.mark.integration
def test_the_exception_of_a_plugin_is_the_cause_and_the_remedy_works(tmp_path):
    install_plugin(tmp_path, jax.__version__)
    script = (
        "from reloom import environment; environment.has_nvidia_gpu = lambda: True\n"
        "from reloom.parallel import startup; startup.start(None, None, None, None)\n"
        "import jax; print(jax.default_backend())"
    )
    failed, chosen = (
        subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"JAX_PLATFORMS": platforms},
            capture_output=True, text=True, timeout=120,
        )
        for platforms in ("", "cpu")
    )  # fmt: skip
    assert failed.returncode and "JAX says: Unable to load cuDNN.\n" in failed.stderr
    assert chosen.stdout == "cpu\n"


def test_hiding_the_gpu_asks_for_the_cpu(machine):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    startup.start(None, None, None, None)
    assert jax.config.values["jax_platforms"] == "cpu"


@pytest.mark.parametrize(("name", "is_gpu"), [("nvidiactl", False), ("libcuda.so.1", True)])
def test_a_driver_without_a_card_is_no_gpu_except_under_wsl(machine, name, is_gpu):
    (machine / "nvidia3").rename(machine / name)
    assert environment.has_nvidia_gpu() == is_gpu


def test_only_inference_allocates_on_demand_and_the_users_choice_stands(machine, monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options  # What the plugin starts with.

    started = []
    monkeypatch.setattr(jax, "devices", lambda platform: started.append(options().get("preallocate")))
    startup.start(None, None, None, None)
    startup.start_for_inference()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    startup.start_for_inference()
    assert started == [None, False, True]
