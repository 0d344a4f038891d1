import dataclasses

import pytest

from reloom.data.examples import as_messages
from reloom.data.templates.plain import RoleTemplate
from reloom.errors import UserError
from reloom.generation.generator import Generator, with_system
from reloom.generation.prompts import History, Window
from tests.generation.models import exactly, lively_model, tokenizer

SIZE = 48


def with_roles(name="gpt2", system=None, form=RoleTemplate, **fields):
    return dataclasses.replace(lively_model(name).loaded, template=form(tokenizer(), system=system, **fields))


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def seen(loaded, window):
    return loaded.template.spelt(window.tokens).replace("<start>", "^").replace("<sep>", ":").replace("<end>", "$")


def test_one_question_is_answered_as_a_bare_prompt_is_and_roles_change_the_answer():
    model, settings = Generator(with_roles()), {"temperature": 0, **exactly(8)}
    answer = model.chat(turns("the weaver"), **settings).tokens
    assert answer == lively_model().generate("the weaver", **settings).tokens
    assert answer != Generator(with_system(model.loaded, "quick")).chat(turns("the weaver"), **settings).tokens


@pytest.mark.parametrize("name", ["gpt2", "encoder_decoder"])
def test_a_long_conversation_loses_its_oldest_exchanges_but_not_its_system_turn(name):
    loaded = with_roles(name, system="S")
    window = Window(loaded, as_messages(turns(*"ABCDEFGHIJKLMNOPQRSTU")))
    assert window.was_cut and seen(loaded, window) == "^^S^I:J$^K:L$^M:N$^O:P$^Q:R$^S:T$^U:"


def test_a_long_answer_pushes_out_the_question_but_not_the_system_turn():
    loaded = with_roles(system="S")
    window = Window(loaded, "Q")
    for _ in range(window.room):
        window.append(tokenizer().encode("A")[0])
    window.slide()
    assert seen(loaded, window) == "^^S^:" + "A" * 32 and window.room == SIZE // 4


def test_a_system_turn_longer_than_the_window_leaves_room_for_the_question():
    loaded = with_roles(system="S" * 100)
    window = Window(loaded, "ABC")
    assert window.was_cut and seen(loaded, window) == f"^^{'S' * 27}^ABC:" and window.room >= SIZE // 4


def test_a_limited_history_starts_with_a_question():
    history = History(with_roles(history=3))
    history.add("a", "A")
    history.add("b", "B")
    assert [message.content for message in history.prompt("c")] == ["b", "B", "c"]


def test_earlier_reasoning_is_left_out_as_a_client_of_the_server_leaves_it_out():
    history = History(with_roles())
    history.add("a", "<think>\nhm\n</think>\n\nA")
    history.add("b", "</think>")
    assert [message.content for message in history.prompt("c")] == ["a", "A", "b", "</think>", "c"]


@pytest.mark.parametrize(("history", "shown"), [(0, "C"), (2, "CBC"), (None, "ABCBC")])
def test_python_shows_a_model_as_many_turns_as_the_server_does(history, shown):
    prompt = Generator(with_roles(history=history)).chat(turns(*"ABCBC"), max_tokens=1).prompt
    assert "".join(filter(str.isupper, prompt)) == shown


def test_any_end_id_ends_an_answer_but_not_before_min_tokens():
    free = lively_model().generate("the weaver", temperature=0, **exactly(12)).tokens
    place = next(index for index in range(2, 12) if free[index] not in free[:index])

    class TwoEnds(RoleTemplate):
        end_ids = (tokenizer().special.end, free[place])

    model = Generator(with_roles(form=TwoEnds))
    done = model.generate("the weaver", temperature=0, min_tokens=place)
    assert (done.tokens, done.finish_reason) == (free[:place], "stop")
    assert free[place] not in model.generate("the weaver", temperature=0, **exactly(12)).tokens


@pytest.mark.parametrize("messages", [[], "Hi", [{"role": "user"}], [{"role": "boss", "content": "Hi"}], ["Hi"]])
def test_messages_that_are_not_are_refused(messages):
    with pytest.raises(UserError, match="message"):
        lively_model().chat(messages)
