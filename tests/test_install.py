"""Installing beside JAX and `transformers`. The resolver is real, and asks the package index."""

import re
import subprocess
import sys

import pytest

from reloom.resources import ROOT

pytestmark = pytest.mark.integration

# From the list that Colab publishes for its GPU image of October 2026, which has Python 3.13.
COLAB = """
jax==0.11.1 jaxlib==0.11.1 jax-cuda13-plugin==0.11.1 transformers==5.21.0 huggingface-hub==1.33.0 tokenizers==0.23.3
tensorflow==2.21.0 tensorflow-text==2.21.1 tensorboard==2.21.0 numpy==2.1.3 scipy==1.16.3 ml-dtypes==0.6.0 optax==0.2.8
orbax-checkpoint==0.12.8 etils==1.14.0 protobuf==6.33.6 pyarrow==23.0.1 sentencepiece==0.2.2 fsspec==2025.12.0
gym==0.25.2 jinja2==3.1.6 openpyxl==3.1.5 safetensors==0.8.0
"""


def uv_pip(*words, given=""):
    command = [sys.executable, "-m", "uv", "pip", *words, "--python", sys.executable]
    done = subprocess.run(command, cwd=ROOT, input=given, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_colab_can_keep_its_jax_its_transformers_and_what_they_rest_on():
    machine = "--python-version", "3.13", "--python-platform", "x86_64-manylinux_2_35"
    chosen = uv_pip("compile", "pyproject.toml", "-", "--no-annotate", *machine, given="\n".join(COLAB.split()))
    assert {*COLAB.split(), "trax==1.4.1"} <= set(chosen.split())


def test_the_install_for_a_gpu_adds_the_plugin_of_the_jax_that_is_here_and_replaces_nothing():
    from importlib.metadata import version

    plan = uv_pip("install", "--dry-run", "-r", "pyproject.toml", "--extra", "cuda")
    assert version("transformers") and f"+ jax-cuda12-plugin=={version('jax')}" in plan
    assert not re.findall(r"^ - (?!nvidia-).*", plan, re.MULTILINE)
