from hypothesis import given
from hypothesis import strategies as st

from reloom.generation.job import TextStream

LETTERS = "ab 한😀"


@given(st.text(LETTERS), st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3), st.integers(1, 9))
def test_a_stream_never_splits_a_character_or_leaks_a_stop_string(text, stops, size):
    stream, data, shown = TextStream(stops), text.encode(), ""
    for start in range(0, len(data), size):
        if not stream.stopped:
            shown += stream.push(data[start : start + size])
    shown += stream.finish()
    ends = range(len(text) + 1)
    found = [
        text[: end - len(stop)] for end in ends for stop in sorted(stops, key=len)[::-1] if text[:end].endswith(stop)
    ]
    assert (shown, stream.stopped) == ((found[0], True) if found else (text, False))


def test_only_what_may_become_a_stop_string_is_held_back():
    stream = TextStream(["END"])
    assert [stream.push(piece) for piece in (b"an E", b"N", b"T E")] == ["an ", "", "ENT "]
    assert stream.finish() == "E"


def test_stray_bytes_are_replaced_and_an_unfinished_last_character_is_dropped():
    stream = TextStream()
    assert stream.push(b"a\xffb" + "한".encode()[:2]) + stream.finish() == "a\ufffdb"


def test_only_the_space_that_a_tokenizer_added_is_dropped():
    stream = TextStream(drop_first_space=True)
    assert stream.push(b" a") + stream.push(b" b") == "a b"
