"""No export, and no imported bundle, tells where anything lay on this machine."""

import functools
import http.server
import sys
import threading

import jax
import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from reloom import resources
from reloom.formats import FORMATS
from reloom.store.loading import read_weights
from tests.formats.samples import command, contents, export, family_bundle

pytestmark = pytest.mark.integration

TELLTALE = "telltale"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It holds a run with an adapter, its base and its data. A URL with a secret validates it."""
    root = tmp_path_factory.mktemp(TELLTALE)
    export(family_bundle(root / "bundle", "llama", "sizes.n_layers = 1"), "huggingface", root / "smol")
    proto = ModelProto.FromString((root / "smol" / "bpe.model").read_bytes())
    proto.trainer_spec.input.append(str(root / "pairs.tsv"))  # As SentencePiece's own command leaves them.
    proto.trainer_spec.model_prefix = str(root / "bpe")
    (root / "smol" / "bpe.model").write_bytes(proto.SerializeToString())
    (root / "pairs.tsv").write_text("".join(f"the weaver {n}\twove {n * 7}\n" for n in range(20)))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        data = ["-train", root / "pairs.tsv", "-val", f"http://127.0.0.1:{server.server_port}/pairs.tsv?key={TELLTALE}"]
        size = ["-steps", 1, "-batch_size", 4, "-max_length", 32, "-gin", "run.samples = 0", "-gin", "lora.rank = 2"]
        command("train", "-dir", root / "run", "-init_from", root / "smol", *data, *size)
        server.shutdown()
    return root


@pytest.fixture
def source_locations():
    """JAX's default, which the other tests turn off."""
    name = "jax_traceback_in_locations_limit"
    before = jax.config.values[name]
    jax.config.update(name, 10)
    yield
    assert jax.config.values[name] == 10
    jax.config.update(name, before)


def leaks(folder):
    private = [TELLTALE, str(resources.ROOT), sys.prefix, "site-packages"]
    files = contents(folder)
    assert files
    return [(str(name), text) for name, content in files.items() for text in private if text.encode() in content]


@pytest.mark.usefixtures("source_locations", "no_xla_flags")
@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=[pytest.mark.integration] * (form == "savedmodel")) for form in FORMATS]
)
@pytest.mark.exhaustive_but("bundle", "stablehlo", "gguf", "huggingface", "peft")
def test_an_export_holds_no_path_and_no_secret(form, root):
    export(root / "run", form, root / f"{form}-export")
    assert not leaks(root / f"{form}-export")


def test_an_imported_bundle_holds_no_path_and_keeps_its_ids(root):
    export(root / "run", "peft", root / "adapter")
    for source in ("smol", "adapter"):
        command("import", "-from", root / source, "-dir", root / f"{source}-import")
        assert not leaks(root / f"{source}-import")
    before, after = (read_weights(root / name).tokenizer for name in ("run", "smol-import"))
    assert TELLTALE.encode() in before.files()["bpe.model"]
    assert after.encode("the weaver 안") == before.encode("the weaver 안")
