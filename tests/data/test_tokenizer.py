import io

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from reloom.data.examples import split_text
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.sources import find_tokenizer
from reloom.data.templates import plain_template
from reloom.data.tokenizer import TOKENIZER_FILES, tokenizer_from_files, train_tokenizer
from reloom.errors import UserError

TEXTS = [f"Line {i} of <pad> the ▁text,\tin /tmp:\n\n  안녕 {'ab' * (i % 7)}." for i in range(60)]
AWKWARD = [
    " ",
    "  ",
    "▁",
    "▅",
    "\t",
    "\r\n",
    "\0",
    "\ufffd",
    "\ufeff",
    "ㅋ",
    "，",
    "e\u0301",
    "😀",
    "⁇",
    "/n",
    "<0x41>",
]
AWKWARD += ["<pad>", "<start>", "<sep>", "<end>", "<unk>", "</s>", "<|endoftext|>"]
ANY_TEXT = st.lists(st.one_of(st.text(), st.sampled_from(AWKWARD))).map("".join)


def byte_level():
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(TEXTS, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    return tokenizer_from_files({"tokenizer.json": model.to_str().encode()})


def foreign(**settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(f"the cat sat on mat {i}" for i in range(99)),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()


@pytest.fixture(scope="module", params=["bpe", "unigram", "smallest bpe", "smallest unigram", "byte level"])
def tokenizer(request):
    if request.param == "byte level":
        return byte_level()
    size = 262 if "smallest" in request.param else 330
    return train_tokenizer(TEXTS, TokenizerOptions(vocab_size=size, kind=request.param.split()[-1]))


@given(text=ANY_TEXT)
@example(text="".join(AWKWARD))
def test_any_text_comes_back_and_gives_no_special_id(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
    assert not set(ids) & {*tokenizer.special, *tokenizer.control_ids}


def test_it_is_rebuilt_from_its_files(tokenizer):
    rebuilt = tokenizer_from_files(tokenizer.files())
    assert set(tokenizer.files()) <= set(TOKENIZER_FILES)
    assert (rebuilt.fingerprint, rebuilt.encode(TEXTS[3])) == (tokenizer.fingerprint, tokenizer.encode(TEXTS[3]))
    assert tokenizer.special.end not in tokenizer.control_ids
    assert not tokenizer.changes


def test_a_document_in_parts_encodes_as_it_does_whole(tokenizer):
    text = " ".join(TEXTS * 5)
    parts = list(split_text(text))
    assert len(parts) > 2
    assert [token for part in parts for token in tokenizer.encode(part)] == tokenizer.encode(text)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_training_repeats_and_learns_newlines(kind):
    texts = [f"{chr(97 + i % 26)}:\n\n{chr(65 + i % 23)}" for i in range(300)]
    first, second = (train_tokenizer(texts, TokenizerOptions(kind=kind)) for _ in range(2))
    assert first.files() == second.files()
    assert len(first.encode(":\n\n")) == 1
    assert len({*first.special, first.unknown_id}) == 5


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("text", ["a", "\t", "".join(map(chr, range(0x4E00, 0x5E00)))], ids=["a", "tab", "alphabet"])
def test_no_corpus_aborts_training(kind, text):
    for size in (262, 263, 300, 10**12):
        tokenizer = train_tokenizer([text], TokenizerOptions(vocab_size=size, kind=kind))
        assert tokenizer.vocab_size <= size
        assert tokenizer.decode(tokenizer.encode(f"{text} b")) == f"{text} b"


def test_a_vocabulary_too_small_names_the_minimum():
    with pytest.raises(UserError, match="minimum is 262"):
        TokenizerOptions(vocab_size=261)


def test_half_a_character_is_refused(byte_tokenizer):
    with pytest.raises(UserError, match="character 2"):
        byte_tokenizer.encode("a\ud83d")


@pytest.mark.parametrize("own", [True, False])
def test_symbols_are_opt_in(own, write, byte_tokenizer):
    symbols = {"/n": "\n", "/b": "/b"}
    if own:
        tokenizer = train_tokenizer(["a/nb/bc"], TokenizerOptions(vocab_size=264, symbols=symbols))
    else:
        tokenizer = find_tokenizer(write("m.model", byte_tokenizer.files()["bpe.model"]), symbols)
    tokenizer = tokenizer_from_files(tokenizer.files())
    assert len(tokenizer.encode("a/nb/bc")) == 5
    assert tokenizer.encode("a\nb") == tokenizer.encode("a/nb")
    assert tokenizer.decode(tokenizer.encode("a/nb/bc")) == "a\nb/bc"
    assert plain_template("pairs", tokenizer).turn_break == "/b"
    assert plain_template("pairs", byte_tokenizer).turn_break == " | "


def test_a_foreign_model_lends_its_own_special_pieces(write):
    model = foreign(user_defined_symbols=["<pad>", "<start>", "<end>"])
    original, tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model), find_tokenizer(write("m", model))
    pad, start, end = original.piece_to_id(["<pad>", "<start>", "<end>"])
    assert tokenizer.special == (pad, start, len(original), end)
    assert tokenizer.vocab_size == len(original) + 1
    assert tokenizer.encode("the cat") == original.encode("the cat")
    assert not set(tokenizer.encode("<pad><start><sep><end>")) & set(tokenizer.special)
    assert tokenizer.files() == {"bpe.model": model}


def test_a_foreign_model_gets_ids_added_and_never_changes_text_silently(write, tmp_path, capsys):
    model, text = foreign(), "the cat sat " * 1000 + "ж"
    original = sentencepiece.SentencePieceProcessor(model_proto=model)
    for _ in ("cold", "warm"):
        options = TokenizerOptions(model=write("m", model))
        tokenizer, train, _ = prepare(DataOptions(train=write("a.txt", text), holdout=0), options, tmp_path / "cache")
        err = capsys.readouterr().err
        assert all(part in err for part in ("changes text", "normalises", "adds a space", " 1 of ", "unknown"))
    assert tokenizer.special == tuple(range(len(original), len(original) + 4))
    assert train.bare(0)[1].tolist() == original.encode(text)


@pytest.mark.parametrize("content", [b"", b"<unk>\t0\n<s>\t0\n", bytes(range(256))])
def test_other_files_are_no_tokenizer(content, write):
    with pytest.raises(UserError, match=r"-tokenizer m\.vocab is no SentencePiece model"):
        find_tokenizer(write("m.vocab", content))
    for name in ("bpe.model", "tokenizer.json"):
        with pytest.raises(UserError, match=name):
            tokenizer_from_files({name: content})


def test_framing(byte_tokenizer):
    _, start, sep, _ = byte_tokenizer.special
    assert plain_template("pairs", byte_tokenizer).frame(" ").ids == [start, *byte_tokenizer.encode(" "), sep]
    assert plain_template("text", byte_tokenizer).frame("a").ids == [start, *byte_tokenizer.encode("a")]
    gpt2 = plain_template("text", byte_level())
    assert gpt2.frame("a").ids == gpt2.tokenizer.encode("a")
    assert gpt2.frame("").ids == [gpt2.tokenizer.special.end]
