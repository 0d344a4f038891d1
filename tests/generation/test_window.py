import pytest

from reloom.data.templates.base import Frame
from reloom.generation.prompts import Window
from tests.generation.models import lively_model, tokenizer

SIZE = 48
_, START, SEP, _ = tokenizer().special


def window(name, kind, prompt):
    loaded = lively_model(name, kind).loaded
    return Window(loaded, Frame([START], list(prompt), [SEP] * (kind == "pairs" or loaded.model.has_encoder)))


def fill(window, first=1000):
    written = list(range(first, first + window.room))
    for token in written:
        window.append(token)
    assert window.room == 0
    return written


def test_a_prompt_is_cut_from_the_left_only_if_it_does_not_fit():
    fits, too_long = (window("gpt2", "pairs", range(100, 100 + count)) for count in (SIZE - 2, SIZE - 1))
    assert not fits.was_cut and len(fits) == SIZE
    assert too_long.was_cut and too_long.tokens == [START, *range(112, 147), SEP]


def test_text_slides_at_a_fixed_stride_and_keeps_the_start_token():
    sliding = window("gpt2", "text", [100, 101])
    text = [100, 101, *fill(sliding)]
    for turn in (2, 3, 4):
        sliding.slide()
        assert sliding.tokens == [START, *text[-36:]] and sliding.room == SIZE // 4
        text += fill(sliding, 1000 * turn)


def test_a_long_response_pushes_out_its_context_but_never_the_separator():
    sliding = window("gpt2", "pairs", range(100, 130))
    response = fill(sliding)
    sliding.slide()
    assert sliding.tokens == [START, *range(112, 130), SEP, *response]
    for turn in (2, 3):
        response += fill(sliding, 1000 * turn)
        sliding.slide()
    assert sliding.tokens == [START, SEP, *response[-35:]]


@pytest.mark.parametrize(("kind", "kept"), [("text", SIZE // 2 - 1), ("pairs", 35)])
def test_an_encoder_decoder_moves_what_it_wrote_into_its_context(kind, kept):
    sliding = window("encoder_decoder", kind, [100, 101])
    assert sliding.tokens == [START, 100, 101, SEP]
    written = fill(sliding)
    sliding.slide()
    assert sliding.tokens == [START, *written[-kept:], SEP] and sliding.prompt_length == kept + 2
    assert kind == "pairs" or len(written) == sliding.room == SIZE // 2  # The halves that it was trained on.
