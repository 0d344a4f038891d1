"""How many earlier turns the answers of a corpus come after."""

import collections

from reloom.data.examples import Conversation, Example, Pair
from reloom.data.templates.base import Template, system_turns
from reloom.data.templates.plain import PlainTemplate

_RARE = 0.01  # So small a share of the answers teaches nothing, and may be a stray ` | ` in a question.


class HistoryCounts:
    def __init__(self, template: Template) -> None:
        self._counts = collections.Counter[int]()
        self._turn_break = template.turn_break if isinstance(template, PlainTemplate) else None
        self._has_system = template.system is not None

    def add(self, example: Example) -> None:
        if isinstance(example, Pair):
            breaks = example.context.count(self._turn_break) if self._turn_break else 0
            self._counts[breaks and breaks - self._has_system] += 1
        elif isinstance(example, Conversation):
            turns = example.messages[system_turns(example.messages) :]
            self._counts.update(max(index - 1, 0) for index, turn in enumerate(turns) if turn.scored)

    def longest(self) -> int | None:
        """In turns before the question, the system turn aside. None if there are no answers."""
        reached = 0
        for turns, count in sorted(self._counts.items(), reverse=True):
            reached += count
            if reached >= _RARE * self._counts.total():
                return turns
        return None
