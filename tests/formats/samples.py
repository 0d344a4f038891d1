"""Tiny bundles with lively weights, and ways to run the commands on them."""

import contextlib
import functools
import io
import json
import subprocess
import sys

import sentencepiece
import tokenizers

from reloom.cli.main import main
from reloom.data.options import TokenizerOptions
from reloom.data.pretrained import read_pretrained
from reloom.data.templates import plain_template
from reloom.data.tokenizer import train_tokenizer
from reloom.data.tokenizer_json import JsonTokenizer
from reloom.store.bundle import write_bundle
from reloom.store.stored import StoredWeights
from tests.data.chat_styles import model_files
from tests.tiny import lively_weights, resolve_model_config, tiny_config

TEXTS = [f"the weaver number {n} wove {n * 7} quick <brown> threads...  Hello, world!" for n in range(60)]
_SIZES = "data.max_length = 96\nsizes.d_model = 24\nsizes.n_layers = 2\nsizes.n_heads = 4\nsizes.d_ff = 20\n"
FAMILIES = {
    "llama": "run.model = @Llama\nLlama.n_kv_heads = 1\nLlama.rope_scaling = {'kind': 'llama3', 'factor': 2, "
    "'original_max_len': 16}\nLlama.tied_head = False",
    "qwen2": "run.model = @Qwen2\nQwen2.n_kv_heads = 2\nQwen2.rope_base = 70",
    "qwen3": "run.model = @Qwen3\nsizes.d_head = 10\nQwen3.sliding_layers = [1]\nQwen3.window = 4",
    "gemma3": "run.model = @Gemma3\nGemma3.sliding_layers = [0]\nGemma3.window = 3\nGemma3.sliding_rope_base = 20\n"
    "Gemma3.query_scalar = 11\nGemma3.rope_scaling = {'kind': 'linear', 'factor': 2}",
    "phi3": "run.model = @Phi3\nPhi3.rotary_share = 0.7\nPhi3.rope_scaling = {'kind': 'longrope', 'factor': 4, "
    "'original_max_len': 96, 'short_factors': [1.5, 2], 'long_factors': [3, 7]}",
    "qwen35": "run.model = @Qwen35\nsizes.d_head = 16\nQwen35.delta_layers = [0]\nQwen35.delta_heads = 6\n"
    "Qwen35.delta_key_heads = 2\nQwen35.delta_d_head = 8\nQwen35.delta_d_key = 8",
    "gpt2 as llama": "run.model = @GPT2\nblock.norm = 'rms'\nblock.rotary = True\nblock.activation = 'swiglu'",
}


@functools.cache
def tokenizer(kind="bpe", symbols=()):
    return train_tokenizer(TEXTS, TokenizerOptions(vocab_size=330, kind=kind, symbols=dict(symbols)))


@functools.cache
def byte_level_tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    return JsonTokenizer(trained.to_str().encode())


def foreign_model(**options):
    """A SentencePiece model with that library's defaults: <unk>, <s> and </s>, and a space before every text."""
    model = io.BytesIO()
    settings = {"vocab_size": 60, "model_type": "bpe", "hard_vocab_limit": False, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, **settings)
    return model.getvalue()


def restyled(style, **parts):
    """A style's template, with parts of its tokenizer changed."""
    files = model_files(style)
    changed = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    changed.model.ignore_merges = parts.pop("ignore_merges", False)
    for name, part in parts.items():
        setattr(changed, name, part)
    return read_pretrained(files | {"tokenizer.json": changed.to_str().encode()})


def tiny_bundle(folder, name="gpt2", kind="pairs", extra="", vocabulary=None, seed=0, template=None):
    return _bundle(folder, tiny_config(name, extra), template or plain_template(kind, vocabulary or tokenizer()), seed)


def family_bundle(folder, family, extra="", template=None):
    return _bundle(folder, f"{_SIZES}{FAMILIES[family]}\n{extra}", template or plain_template("pairs", tokenizer()))


def _bundle(folder, gin, template, seed=0):
    model, settings = resolve_model_config(gin, template.tokenizer.vocab_size)
    write_bundle(folder, StoredWeights(lively_weights(model, seed), template, settings, 7, model.config))
    return folder


def command(*arguments):
    """The JSON result of a command that must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*map(str, arguments), "-json"]) == 0
    return json.loads(out.getvalue())


def refusal(capsys, *arguments, status=2):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status
    return capsys.readouterr().err


def export(source, form, out, *flags):
    return command("export", "-dir", source, "-format", form, "-out", out, *flags)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_without(modules, script, request):
    """Runs `script` in a fresh process that cannot import `modules`. It reads `request` and sets `answer`."""
    opening = (
        f"import json, sys\nsys.modules.update(dict.fromkeys({list(modules)!r}))\nrequest = json.load(sys.stdin)\n"
    )
    finished = subprocess.run(
        [sys.executable, "-I", "-c", f"{opening}{script}\nprint(json.dumps(answer))"],
        input=json.dumps(request, default=str),
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])
