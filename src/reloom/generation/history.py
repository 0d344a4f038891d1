"""Which turns of a conversation a model is shown."""

import bisect
import logging
from collections.abc import Sequence

from reloom.data.examples import Message, Prompt
from reloom.data.templates.base import Template, system_turns
from reloom.generation.window import Window
from reloom.store.loading import LoadedModel

logger = logging.getLogger(__name__)


def open_window(loaded: LoadedModel, prompt: Prompt) -> Window:
    """A conversation that is too long loses whole turns first, if the model can tell them apart."""
    window = _window(loaded, prompt)
    if window.was_cut and not isinstance(prompt, str) and loaded.template.has_roles:
        window = _window(loaded, _newest_turns(loaded, prompt))
        window.was_cut = True
    return window


def within_history(template: Template, messages: Sequence[Message]) -> tuple[Message, ...]:
    """The system turn, the last question, and at most `template.history` turns before it."""
    if template.history is None:
        return tuple(messages)
    starts = _starts(template, messages)
    start = next((start for start in starts if start >= len(messages) - 1 - template.history), starts[-1])
    return (*messages[: system_turns(messages)], *messages[start:])


def _newest_turns(loaded: LoadedModel, messages: Sequence[Message]) -> tuple[Message, ...]:
    """Of a conversation that is too long: the system turn, the last question, and as many turns before it as fit."""
    system = messages[: system_turns(messages)]
    starts = _starts(loaded.template, messages)[-loaded.model.max_len :]

    def fits(start: int) -> bool:
        window = _window(loaded, [*system, *messages[start:]])
        # With roles, the answer gets room too: sliding soon after would cut a turn in two.
        most = window.rules.kept + len(window.rules.prefix) + len(window.rules.suffix)
        return not window.was_cut and (len(window) <= most or not loaded.template.has_roles)

    return (*system, *messages[starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)] :])


class History:
    """The turns of a chat. `most` is how many earlier ones a prompt may hold; None is the model's own limit."""

    def __init__(self, loaded: LoadedModel, most: int | None = None) -> None:
        self._loaded = loaded
        self._template = loaded.template if most is None else loaded.template.with_history(most)
        self._turns: list[Message] = []
        self._has_warned = False

    def prompt(self, question: str) -> tuple[Message, ...]:
        turns = within_history(self._template, [*self._turns, Message("user", question)])
        fitting = _newest_turns(self._loaded, turns) if _window(self._loaded, turns).was_cut else turns
        if len(fitting) < len(turns) and not self._has_warned:
            logger.warning(
                "the conversation has outgrown the model's window, so its oldest turns are left out from now on."
            )
            self._has_warned = True
        return fitting

    def add(self, question: str, answer: str) -> None:
        """Some chat templates need an answer between two questions, so even an empty one is kept for them."""
        self._turns.append(Message("user", question))
        if answer.strip() or self._loaded.template.has_roles:
            self._turns.append(Message("assistant", answer))


def _window(loaded: LoadedModel, prompt: Prompt) -> Window:
    template = loaded.template.with_kind("pairs") if loaded.model.has_encoder else loaded.template
    return Window(loaded, template.frame(prompt))


def _starts(template: Template, messages: Sequence[Message]) -> list[int]:
    """Where what follows the system turn may begin."""
    first, anywhere = system_turns(messages), not template.has_roles
    return [first, *(i for i in range(first + 1, len(messages)) if anywhere or messages[i].role == "user")]
