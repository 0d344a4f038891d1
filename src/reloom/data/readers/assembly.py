"""Makes the example of one record, once it is known which key holds what."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from reloom.data.examples import Conversation, Example, Message, document
from reloom.data.readers.conversations import may_be_conversation
from reloom.data.readers.file_report import Counter, FileReport
from reloom.data.readers.layout import Layout
from reloom.data.readers.names import PASSAGE, QUESTION, TASK, VAGUE_LABELS, VETOES, meaning, own_name, quoted
from reloom.data.readers.nesting import is_conversation
from reloom.data.readers.threads import Tree, scene_keys, script_remedy, tree_nodes
from reloom.data.readers.turns import Turns, packed, turn_keys
from reloom.data.readers.values import BadRecordError, Record, as_text, decoded, holds_text, truth, with_numbers

_EFFORTS = ("on", "off", "true", "false", "none", "low", "medium", "high")  # A setting, and no reasoning.
_OPTIONS = re.compile("choices|options", re.IGNORECASE)
_RATINGS = ("helpfulness", "rating", "score", "overallscore", "reward", "quality", "weight")
_GROUNDS = ("choices", "options", "article", "paragraph", "document", "text", "knowledge", "support", "history")
_OPPOSITES = {"0": "1", "0.0": "1.0", "-1": "1", "-1.0": "1.0", "no": "yes", "negative": "positive"}


class Examples:
    def __init__(self, file: FileReport, turns: Turns, form: str) -> None:
        self._file, self._turns, self._form = file, turns, form
        self._described: set[tuple[tuple[str, ...], str, str]] = set()
        self.counters: list[Counter] = []  # Those of the latest record.

    def of(self, line: int, record: Record, layout: Layout, uses: dict[str, str], has_turns: bool) -> Iterable[Example]:
        """`uses` has the keys that were used on the way here. `has_turns` says that the text is a conversation."""
        key = str(layout.text)
        is_pair = bool(layout.context) or has_turns
        uses |= dict.fromkeys(layout.context, "context")
        uses[key] = "response" if layout.context else "conversation" if has_turns else "document"
        examples: Iterable[Example] = ()
        if layout.rejected:
            uses[layout.rejected] = "left out"
            self._file.choose(f"preference data: '{key}' is learnt, and '{layout.rejected}' is left out")
        if not is_pair:
            examples = self._document(line, as_text(record[key], key))
        elif all(self._is_good(line, record, label, key, uses) for use, label in layout.beside if use == "label"):
            examples = list(self._answered(line, record, layout, uses, has_turns))
        self._describe(record, layout, uses)
        self.counters = self._file.account(record, uses)
        return examples

    def _document(self, line: int, text: str) -> Iterable[Example]:
        if text.strip():
            return document([text])
        self._file.tally(line, "Empty texts skipped")
        return ()

    def _is_good(self, line: int, record: Record, key: str, answer: str, uses: dict[str, str]) -> bool:
        verdict, word, spelling = truth(record[key]), own_name(key), str(record[key]).strip().casefold()
        if word in VETOES:  # Under that name, anything but a flag is the rejected answer itself.
            verdict = {"true": False, "false": True}.get(spelling)
        # There a number or a `no` is more often a class or an option, except beside TRL's `completion`.
        is_vague = word in VAGUE_LABELS and meaning(answer).word != "completion"
        if is_vague and spelling in (*_OPPOSITES, *_OPPOSITES.values()):
            if verdict is False:
                remedy = f"if that means bad, give -keep {key}={_OPPOSITES[spelling]}"
                self._file.choose(f"answers whose '{key}' is {spelling} are learnt ({remedy})")
            return True
        if verdict is not None:
            uses[key] = "label"
        if verdict is False:
            self._file.tally(line, f"Answers left out because '{key}' marks them as bad (-ignore {key} keeps them)")
        return verdict is not False

    def _answered(
        self, line: int, record: Record, layout: Layout, uses: dict[str, str], has_turns: bool
    ) -> Iterator[Example]:
        key = str(layout.text)
        asked = self._asked(line, record, layout, uses)
        opening, history, reasoning = self._beside(line, record, layout, uses) if layout.beside else ([], [], "")
        if has_turns and (nodes := tree_nodes(record[key])):
            tree = Tree(self._file, self._turns)
            for node in nodes:
                tree.add(line, node, key)
            for found in tree.conversations():
                yield Conversation.of((*opening, *history, *asked, *found.messages), found.place)
            return
        if has_turns:
            later = self._messages(line, record[key], key)
            first = next((turn for turn in later if turn.role != "system"), None)
            if first and first.role == "user" and (layout.rejected or (asked and asked[-1].content in first.content)):
                asked = []  # The answer is a whole conversation, question and all.
                opening = _unrepeated(record, layout, uses, opening)
        else:
            later = [Message("assistant", as_text(record[key], key), True)]
            if not later[0].content.strip():
                raise BadRecordError("the response is empty")
            used = (key for key in layout.context if uses[key] == "context")
            if not (opening or history or reasoning) and not any(_has_turns(record, k, layout) for k in used):
                if not asked[0].content:
                    self._file.tally(line, "Pairs kept that have no context")
                yield Conversation((asked[0].content, later[0].content), (self._file.number, line))
                return
        if not any(turn.role == "assistant" and (turn.content.strip() or turn.has_tools) for turn in later):
            raise self._turns.no_answer()
        if reasoning:
            later[-1] = later[-1]._replace(extra=packed({"reasoning_content": reasoning} | later[-1].fields))
        yield from self._turns.conversation(line, _opened_by(opening, [*history, *asked, *later]))

    def _asked(self, line: int, record: Record, layout: Layout, uses: dict[str, str]) -> list[Message]:
        """The context, in which no turn is scored."""
        turns, texts = list[Message](), list[str]()
        for key in layout.context:
            if key != layout.context[0] and _repeats(key, record, layout):
                uses[key] = "repeated"
            elif _has_turns(record, key, layout):
                turns += [turn._replace(scored=False) for turn in self._messages(line, record[key], key)]
            elif isinstance(record[key], list) and (meaning(key).word in (*PASSAGE, *TASK) or _OPTIONS.search(key)):
                texts.append("\n\n".join(as_text(part, key) for part in record[key]))
            else:
                texts.append(as_text(record[key], key))
        text = texts[0] if len(texts) == 1 else "\n\n".join(filter(str.strip, texts))
        if text and turns and turns[-1].role == "user" and isinstance(record[layout.context[0]], str):
            return _opened_by([Message("system", text)], turns)
        return [*turns, Message("user", text)] if texts and (text or not turns) else turns

    def _messages(self, line: int, value: Any, key: str) -> list[Message]:
        if isinstance(value, list) and value and isinstance(value[0], dict) and len(value[0]) > 2:
            keys, scenes = turn_keys(tuple(value[0])), scene_keys(tuple(value[0]))
            if "text" in keys and "role" in keys and len({str(_cells(turn, scenes)) for turn in value}) > 1:
                remedy = script_remedy([keys["role"], keys["text"], *scenes], value[0][keys["role"]])
                raise BadRecordError(f"the turns are those of several conversations, by '{scenes[0]}'", remedy)
        return self._turns.of(line, [value] if isinstance(value, dict) else value, key)

    def _beside(
        self, line: int, record: Record, layout: Layout, uses: dict[str, str]
    ) -> tuple[list[Message], list[Message], str]:
        """The system turn with the tools, the earlier turns, and the answer's reasoning."""
        system, history, reasoning, tools = "", list[Message](), "", Record()
        for use, key in layout.beside:
            value = record[key] if use in ("system turn", "reasoning") else decoded(record[key])
            if key in uses or use in ("label", "winner"):
                continue
            if use == "system turn" and not isinstance(value, bool):
                system = "\n\n".join(filter(str.strip, [system, self._turns.text(value, key, {}, [])]))
            elif use == "earlier turns" and isinstance(value, list) and may_be_conversation(value):
                history = self._messages(line, value, key)
            elif use == "reasoning" and type(value) is str and value.casefold() not in _EFFORTS:
                reasoning = as_text(value, key) if value.strip() else ""
            elif use == "tools" and isinstance(value, list) and value and all(isinstance(v, dict) for v in value):
                tools = {"tools": with_numbers(value)}
            elif value:
                continue
            uses[key] = use
        opening = [Message("system", system if system.strip() else "", extra=packed(tools))]
        return opening if system.strip() or tools else [], history, reasoning

    def _describe(self, record: Record, layout: Layout, uses: dict[str, str]) -> None:
        key = str(layout.text)
        if len(self._described) >= 256 or (shape := (tuple(uses), key, uses[key])) in self._described:
            return
        self._described.add(shape)
        sources = {use: " and ".join(quoted(k for k in uses if uses[k] == use)) for use in uses.values()}
        order = (
            "system turn",
            "tools",
            "earlier turns",
            "context",
            "reasoning",
            "response",
            "conversation",
            "document",
        )
        said = [f"{use} from {sources[use]}" for use in order if use in sources]
        self._file.choose(f"{self._form}; {', '.join(said)}")
        if not self._file.options.wanted:
            self._hint([other for other in record if other not in uses], record, layout)

    def _hint(self, ignored: list[str], record: Record, layout: Layout) -> None:
        """Some ignored keys may well matter, but only the user can tell how."""
        for key in ignored:
            if own_name(key) == "split":
                self._file.choose(f"records of every '{key}' are read (-keep {key}=train reads just those)")
            elif own_name(key) in _RATINGS and layout.context and not layout.rejected:
                self._file.choose(f"answers are learnt whatever their '{key}' (-keep {key}=4,5 keeps such values only)")
        if layout.context and type(asked := record[layout.context[0]]) is str:
            # One that holds the question is the example written out.
            grounds = [k for k in ignored if own_name(k) in _GROUNDS and record[k] and not holds_text(record[k], asked)]
            if grounds:
                columns = shlex.quote(f"{'+'.join([*layout.context, *grounds])},{layout.text}")
                self._file.choose(f"if the answers depend on {' and '.join(quoted(grounds))}, give -columns {columns}")


def _opened_by(opening: list[Message], turns: list[Message]) -> list[Message]:
    """A conversation has one system turn to open it, which also carries the tools, unless it lists them itself."""
    if not opening:
        return turns
    system, tools = opening[0].content, opening[0].fields
    if turns[0].role == "system":
        own, *turns = turns
        system = own.content if system in own.content else "\n\n".join(filter(str.strip, [system, own.content]))
    names = re.findall(r'"name": "([^"]+)"', json.dumps(tools, ensure_ascii=False))
    if names and all(re.search(rf"""name['"]: ?['"]{re.escape(name)}['"]""", system) for name in names):
        tools = {}
    return [Message("system", system, extra=packed(tools)), *turns]


def _unrepeated(record: Record, layout: Layout, uses: dict[str, str], opening: list[Message]) -> list[Message]:
    """The opening, with any passage or instruction that a whole conversation lacks. Corrects the context's uses."""
    for key in layout.context:
        if type(text := record[key]) is not str or holds_text(record[str(layout.text)], text):
            uses[key] = "repeated"
        elif layout.context[1:] and meaning(key).word in ("instruction", *PASSAGE):
            uses[key], opening = "system turn", _opened_by(opening, [Message("system", as_text(text, key))])
        else:
            del uses[key]
    return opening


def _has_turns(record: Record, key: str, layout: Layout) -> bool:
    return isinstance(record[key], list) and (key in layout.conversations or is_conversation(record[key]))


def _repeats(key: str, record: Record, layout: Layout) -> bool:
    """An instruction may quote the question beside it, and a prompt may be the instruction written out."""
    word, value, instruction = meaning(key).word, record[key], record[layout.context[0]]
    if meaning(layout.context[0]).word != "instruction" or word not in QUESTION:
        return False
    if word == "prompt" and type(instruction) is str and instruction.strip() and holds_text(value, instruction):
        return True
    return isinstance(value, str) and any(holds_text(record[other], value) for other in layout.context if other != key)


def _cells(turn: Any, keys: Iterable[str]) -> list[Any]:
    return [turn.get(key) for key in keys] if isinstance(turn, dict) else []
