"""Learns a lossless SentencePiece vocabulary."""

import collections
import io

import sentencepiece

from reloom.data.examples import split_text
from reloom.data.options import TokenizerOptions
from reloom.data.tokenizer import SPACE_MARK, SPECIAL_PIECES, SentencePieceTokenizer, spell_symbols

SAMPLE_CHARACTERS = {"bpe": 8_000_000, "unigram": 2_000_000}  # Larger corpora are sampled down to this.
_ALPHABET_SHARE = 0.75  # Single characters may take this much of the free ids; rarer ones are spelt in bytes.
_BOUNDARY = "\t"  # The trainer lets no piece contain a tab.
_RESERVED = f"\0{SPACE_MARK}▅"  # The trainer gives these a meaning of its own.


def train_tokenizer(texts: list[str], options: TokenizerOptions) -> SentencePieceTokenizer:
    """The vocabulary comes out smaller than asked for if the texts hold too few distinct pieces."""
    symbols = options.symbols or {}
    texts = spell_symbols(texts, symbols)
    for symbol in symbols:  # They are pieces already.
        texts = [text.replace(symbol, _BOUNDARY) for text in texts]
    free_ids = options.vocab_size - options.smallest_vocab_size
    sentences = _limit_alphabet([part for text in texts for part in split_text(text)], free_ids) if free_ids else []
    pad, start, sep, end = SPECIAL_PIECES
    model = io.BytesIO()
    sentencepiece.set_random_generator_seed(options.seed)
    sentencepiece.SentencePieceTrainer.train(
        # Without a piece for the space, it would fall back to the bytes of its mark.
        sentence_iterator=iter([" ", *sentences]),
        model_writer=model,
        model_type=options.kind,
        vocab_size=min(options.vocab_size, options.smallest_vocab_size + 2 * sum(map(len, sentences))),
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        byte_fallback=True,
        character_coverage=1.0,
        allow_whitespace_only_pieces=True,
        max_sentence_length=1 << 16,
        pad_id=0,
        pad_piece=pad,
        bos_id=1,
        bos_piece=start,
        eos_id=2,
        eos_piece=end,
        unk_id=3,
        control_symbols=[sep],
        user_defined_symbols=sorted(symbols),
        num_threads=4,  # Fixed, because unigram sums by thread and every machine must learn the same model.
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue(), symbols)


def _limit_alphabet(sentences: list[str], free_ids: int) -> list[str]:
    """Hides the rarest characters from the trainer, which aborts if the alphabet outgrows the vocabulary."""
    counts = collections.Counter("".join(sentences))
    ranked = [letter for letter, _ in counts.most_common() if letter not in f" {_BOUNDARY}{_RESERVED}"]
    room = int(free_ids * _ALPHABET_SHARE)
    hidden = {ord(letter): _BOUNDARY for letter in [*ranked[room:], *_RESERVED] if letter in counts}
    return [sentence.translate(hidden) for sentence in sentences] if hidden else sentences
