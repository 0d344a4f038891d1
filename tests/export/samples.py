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
from reloom.data.template import plain_template
from reloom.data.tokenizer import train_tokenizer
from reloom.data.tokenizer_json import JsonTokenizer
from reloom.models.resolving import resolve_model_config
from reloom.store.bundle import write_bundle
from reloom.store.stored import StoredWeights
from tests.data.chat_styles import model_files
from tests.tiny import lively_weights, tiny_config

TEXTS = [f"the weaver number {n} wove {n * 7} quick <brown> threads...  Hello, world!" for n in range(60)]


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
    template = template or plain_template(kind, vocabulary or tokenizer())
    model, config_text = resolve_model_config(tiny_config(name, extra), template.tokenizer.vocab_size)
    write_bundle(folder, StoredWeights(lively_weights(model, seed), template, config_text, 7, model.config))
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
