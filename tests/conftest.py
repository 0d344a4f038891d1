import gc
import importlib
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

# Set before any library loads: tests stay on the CPU and off the network, with four simulated devices.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", JAX_NUM_CPU_DEVICES="4")
os.environ["RELOOM_PRECISION"] = "float32"  # What 'auto' means, so that results are the same on any CPU.
os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1] / "src")  # For the processes that tests start.
os.environ.setdefault("RELOOM_CACHE", tempfile.mkdtemp(prefix="reloom-tests-"))
# Tiny models spend their time compiling, not running, and many tests compile the same program.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(os.environ["RELOOM_CACHE"], "compiled"))
os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", "-1")  # With a limit, each write lists every entry.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10."),  # JAX 0.12 aborts on it.
)

import hypothesis
import pytest

from reloom.cli.terminal import show_log
from reloom.environment import quieten_libraries

gc.set_threshold(100_000, 20, 100)  # Tracing makes many small objects, and little garbage.
quieten_libraries()
show_log()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before -m chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("exhaustive_but")) and item.callspec.id not in mark.args:
            item.add_marker("exhaustive")


def pytest_collection_finish():
    if "jax" in sys.modules:  # Tests of the data alone need not wait for JAX.
        importlib.import_module("tests.programs").share()
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python would each collect several times on their way out, for seconds at a time.


@pytest.fixture(scope="session")
def corpora():
    """The folder of public corpora, which is not part of the project."""
    folder = Path(os.environ.get("RELOOM_CORPORA", Path(__file__).resolve().parents[1] / "corpora"))
    if not folder.is_dir():
        pytest.skip("the public corpora are absent; set RELOOM_CORPORA to their folder")
    return folder


@pytest.fixture
def no_xla_flags(monkeypatch):
    """TensorFlow has an older XLA, which aborts on a flag that it does not know."""
    import jax

    jax.devices()  # JAX reads the flags once, and so keeps them.
    monkeypatch.delenv("XLA_FLAGS")
