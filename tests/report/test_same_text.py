"""What lets runs with different tokenizers be ranked: a fingerprint of the text that they were validated on."""

from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from tests.runs import PAIRS


def test_it_follows_the_text_and_neither_the_tokenizer_nor_the_framing(tmp_path):
    def held_out(pairs, vocab_size, **options):
        (path := tmp_path / "pairs.tsv").write_text("".join(f"{asked}\t{said}\n" for asked, said in pairs))
        data = DataOptions(str(path), holdout=0.5, **options)
        return prepare(data, TokenizerOptions(vocab_size), tmp_path / "cache").val

    first, other_tokens, framed = held_out(PAIRS, 270), held_out(PAIRS, 300), held_out(PAIRS, 300, system="Count.")
    assert len({first.fingerprint, other_tokens.fingerprint, framed.fingerprint}) == 3
    assert first.text_fingerprint == other_tokens.text_fingerprint == framed.text_fingerprint
    edited = held_out([(asked, said.replace("is", "IS")) for asked, said in PAIRS], 270)
    assert edited.text_fingerprint != first.text_fingerprint
