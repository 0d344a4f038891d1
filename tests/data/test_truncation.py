import pytest

from reloom.data.examples import Message
from reloom.data.templates.plain import PlainTemplate, RoleTemplate
from reloom.data.truncation import fit

TURNS = [Message("system", "STUVWXYZ"), Message("user", "a"), Message("assistant", "A"), Message("user", "01234567")]


def shown(template, fitted):
    return template.spelt(fitted.frame.ids).replace("<start>", "^").replace("<sep>", ":").replace("<end>", "$")


@pytest.mark.parametrize(
    ("limits", "expected", "turns"),
    [
        ({"room": 25}, "^^STUVWXYZ^a:A$^01234567:", 4),
        ({"room": 24}, "^^STUVWXYZ^01234567:", 2),
        ({"room": 16, "longest": 20}, "^^STUVWXYZ^01234567:", 2),
        ({"room": 16, "most_framing": 12}, "^^STUVWXYZ^4567:", 2),
        ({"room": 14}, "^^SYZ^1234567:", 2),
    ],
)
def test_a_prompt_loses_its_oldest_turns_before_any_is_cut(limits, expected, turns, byte_tokenizer):
    template = RoleTemplate(byte_tokenizer)
    fitted = fit(template, TURNS, **limits)
    assert (shown(template, fitted), len(fitted.messages)) == (expected, turns)


@pytest.mark.parametrize("form", [PlainTemplate, RoleTemplate])
def test_a_prompt_always_fits_and_still_asks_for_an_answer(form, byte_tokenizer):
    template = form(byte_tokenizer)
    for room in range(3, 40):
        fitted = fit(template, TURNS, room)
        assert len(fitted.frame.ids) <= room and shown(template, fitted).endswith("7:")
