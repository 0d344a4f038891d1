import os
import subprocess
import sys

SCRIPT = """
from reloom.environment import prepare_process
prepare_process()
import jax, pathlib, os

def compile_afresh(function):
    jax.clear_caches()
    assert jax.jit(function)(0.0) == function(0.0)
    return sorted(pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"*{function.__name__}*-cache"))

def first(x): return x + 1
def second(x): return x + 2

(entry,) = compile_afresh(first)
entry.write_bytes(cut := entry.read_bytes()[:50])
assert compile_afresh(first) == [entry] and len(entry.read_bytes()) > len(cut)

entry.with_name(entry.name.replace("-cache", "-atime")).unlink()  # As a kill between JAX's two writes leaves it.
compile_afresh(second)
assert compile_afresh(second)
"""


def test_damaged_programs_are_replaced(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment |= {"RELOOM_CACHE": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
