import json

import pytest

from reloom.data.corpus import Corpus
from reloom.data.examples import Conversation, Document, continues
from reloom.data.notes import Notes
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import encode_sources
from reloom.data.templates.plain import joined_pairs
from reloom.data.tokenizer import train_tokenizer


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RELOOM_CACHE", str(tmp_path / ".user-cache"))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def read():
    """Gives pairs, and the answers of conversations, as tuples, and documents as strings.

    `read.notes` holds what the last call reported.
    """

    def read(names, **options):
        corpus, notes, found = Corpus(names, DataOptions(**options)), Notes(), []
        for example in corpus.read(notes):
            if isinstance(example, Conversation) and not example.is_pair:
                found += [pair.texts for pair in joined_pairs(example, " | ", notes)]
            elif continues(example):
                found[-1] += example.text
            else:
                found.append(example.text if isinstance(example, Document) else example.texts)
        read.notes = "\n".join(notes.lines(corpus.names))
        return found

    return read


@pytest.fixture(scope="session")
def byte_tokenizer():
    """One token a byte, so that lengths are plain to see."""
    return train_tokenizer(["x"], TokenizerOptions(vocab_size=262))


@pytest.fixture
def cache_of(write, tmp_path, byte_tokenizer):
    def cache_of(examples):
        records = [{"text": e} if isinstance(e, str) else {"prompt": e[0], "completion": e[1]} for e in examples]
        name = write("examples.jsonl", "\n".join(map(json.dumps, records)))
        return encode_sources(name, DataOptions(), byte_tokenizer, tmp_path / "cache")

    return cache_of
