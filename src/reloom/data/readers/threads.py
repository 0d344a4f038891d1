"""Conversations whose turns come one by one: reply trees, and scripts with a turn in each row."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reloom.data.examples import Conversation, Message
from reloom.data.readers.file_report import FileReport
from reloom.data.readers.names import fold, listing, own_name, quoted
from reloom.data.readers.turns import ROLES, Turns, is_turn, speaker, turn_keys
from reloom.data.readers.values import BadRecordError, Record, as_number, as_text, records_in

MAX_SCRIPT_TURNS = 100  # Where nothing tells where a conversation ends.
_SPEAKERS = ("speaker", "speakername", "character", "charactername")
SPEAKER_WORDS = {"speaker", "character", "interlocutor"}
_MAYBE_SPEAKERS = ("name", "role", "actor", "char", "player", "person", "who", "author", "sender", "from")
_LINES = ("line", "linetext", "playerline", "dialogue", "dialog", "utterance", "speech", "spokenwords")
_MAYBE_LINES = ("text", "content", "message", "value", "sentence", "transcript", "fulltext", "quote")
_SCENES = ("conversation", "dialogue", "dialog", "chat", "session", "thread", "season", "episode", "act", "scene")


class _Node(NamedTuple):
    line: int
    messages: list[Message]
    parent: object
    rank: float | None


class Tree:
    """Each path to a leaf is a conversation. An answer is scored in the first one that holds it."""

    def __init__(self, file: FileReport, turns: Turns) -> None:
        self._file, self._turns = file, turns
        self._nodes: dict[object, _Node] = {}

    def add(self, line: int, turn: Any, path: str, parent: object = None) -> None:
        if not isinstance(turn, dict):
            raise BadRecordError(f"'{path}' is not a list of objects with a role and content")
        turn = _unwrapped(turn)
        keys = turn_keys(tuple(turn), self._file.options.listed("ignore"))
        given = {use: turn[key] for use, key in keys.items()}
        if parent is None and given.get("parent") not in (None, ""):
            parent = _id(given["parent"])
        own: object = object() if given.get("id") is None else _id(given["id"])
        if own in self._nodes:
            raise BadRecordError(f"the id in '{keys['id']}' is that of an earlier message")
        replies = records_in(given.get("replies"))
        uses = ("id", "parent", "rank", *["replies"] * (bool(replies) or not given.get("replies")))
        messages = self._turns.turn(line, turn, path, uses) if "role" in keys else []
        self._nodes[own] = _Node(line, messages, parent, as_number(given.get("rank")))
        for reply in replies:
            self.add(line, reply, path, own)

    def conversations(self) -> Iterator[Conversation]:
        replies = collections.defaultdict(list)
        for own, node in self._nodes.items():
            if is_orphan := node.parent is not None and node.parent not in self._nodes:
                self._file.tally(node.line, "Messages whose parent is missing, kept as context only")
                node.messages[:] = _unscored(node.messages)
            replies[None if is_orphan else node.parent].append(own)
        waiting, path = [(own, 0) for own in reversed(replies[None])], list[Message]()
        while waiting:
            own, depth = waiting.pop()
            node = self._nodes.pop(own)
            path[depth:] = node.messages
            self._prefer([self._nodes[reply] for reply in replies[own]])
            waiting += [(reply, len(path)) for reply in reversed(replies[own])]
            if not replies[own] and any(message.scored for message in path):
                yield from self._turns.conversation(node.line, path)
                path = _unscored(path)
        for node in self._nodes.values():
            self._file.bad(node.line, "the message's parents form a loop")

    def _prefer(self, siblings: Sequence[_Node]) -> None:
        answers = [node for node in siblings if any(message.scored for message in node.messages)]
        best = min((node.rank for node in answers if node.rank is not None), default=None)
        for node in answers:
            if best is not None and node.rank != best:
                self._file.tally(node.line, "Answers not learnt because another has a better 'rank'")
                node.messages[:] = _unscored(node.messages)


class Script:
    """The rows of -turns. Lines that follow each other are one turn if they are the users', or one assistant's."""

    def __init__(self, file: FileReport, turns: Turns) -> None:
        self._file, self._turns = file, turns
        self._lines: list[tuple[str, list[str]]] = []
        self._scene: tuple[list[str], object] | None = None
        self._voice = ""
        self._scenes: set[int] = set()
        self._speakers: dict[str, None] = {}
        self._start, self._is_answered = 0, False

    def add(self, line: int, record: Record, keys: Sequence[str], within: object) -> Iterator[Conversation]:
        """`within` tells apart the lists that nested rows come from."""
        name, text, *scene = (as_text(record[key], key) for key in keys)
        self._file.account(record, dict.fromkeys(keys, "scene") | {keys[0]: "speaker", keys[1]: "text"})
        if not text.strip():
            self._file.tally(line, "Empty texts skipped")
            return
        role = "assistant" if name.strip().casefold() in self._turns.assistants else ROLES.get(fold(name), "user")
        if len(self._speakers) <= 12:
            self._speakers[name.strip()] = None
        voice = name.strip().casefold() if role == "assistant" else role
        is_long = not (scene or within) and len(self._lines) >= MAX_SCRIPT_TURNS
        if self._scene and within == self._scene[1]:  # A sheet may name a scene in its first row only.
            scene = [now if now.strip() else before for now, before in zip(scene, self._scene[0], strict=True)]
        if (scene, within) != self._scene:
            yield from self._ended()
            self._scene = scene, within
            if (digest := hash((*scene, within))) in self._scenes:
                self._file.tally(line, "Scenes that come again after another, read as new conversations")
            self._scenes.add(digest)
        elif is_long and self._lines[-1][0] == "assistant" and voice != self._voice:
            self._file.choose(f"with no scene in -turns, a new conversation starts every {MAX_SCRIPT_TURNS} turns")
            yield from self._ended()
        self._start = self._start if self._lines else line
        if not self._lines or voice != self._voice:
            self._lines.append((role, []))
        self._voice = voice
        self._lines[-1][1].append(text)

    def conversations(self) -> Iterator[Conversation]:
        yield from self._ended()
        if self._speakers and not self._is_answered:
            speakers = listing(quoted(self._speakers))
            raise self._file.error(self._start, f"no speaker is the assistant. Give -assistant one of {speakers}.")

    def _ended(self) -> Iterator[Conversation]:
        messages = [Message(role, "\n".join(texts), role == "assistant") for role, texts in self._lines]
        self._lines = []
        if any(message.scored for message in messages):
            self._is_answered = True
            yield from self._turns.conversation(self._start, messages)
        elif messages:
            self._file.tally(self._start, "Scenes skipped in which the assistant does not speak")


def is_linked(keys: Mapping[str, str]) -> bool:
    return "id" in keys and "parent" in keys


def tree_nodes(value: Any) -> list[Any]:
    """The turns of a value that is a reply tree, else none."""
    nodes = records_in(value) or [value]
    for turn in (_unwrapped(node) for node in nodes[:3] if isinstance(node, dict)):
        keys = turn_keys(tuple(turn))
        has_links = is_linked(keys) and nodes[0] is not value
        if (has_links or records_in(turn.get(keys.get("replies", "")))) and is_turn(turn):
            return nodes
    return []


@functools.lru_cache(256)
def script_keys(keys: tuple[str, ...]) -> list[str]:
    """The speaker, the line and the scene, if the names are those of a script."""
    by_name = {own_name(key): key for key in reversed(keys)}
    for speakers, lines in ((_SPEAKERS, _LINES + _MAYBE_LINES), (_MAYBE_SPEAKERS, _LINES)):
        found = [next((by_name[name] for name in names if name in by_name), "") for names in (speakers, lines)]
        if all(found):
            return [*found, *scene_keys([key for key in keys if key not in found])]
    return []


def scene_keys(keys: Sequence[str]) -> list[str]:
    names = {scene + ending for scene in _SCENES for ending in ("", "id", "no", "number")}
    return [key for key in keys if own_name(key.rstrip(".")) in names]


def script_remedy(keys: Sequence[str], name: Any) -> str:
    """`keys` are the speaker, the line and the scene, and `name` is a speaker's."""
    turns = ",".join(keys)
    flags = f"-turns {repr(turns) if ' ' in turns else turns}" + " -assistant NAME" * (fold(speaker(name)) not in ROLES)
    scenes = "" if keys[2:] else " (a third name in -turns tells conversations apart)"
    text = repr(keys[1]) if " " in keys[1] else keys[1]
    return f"To make conversations give {flags}{scenes}; for documents, -columns {text}; for pairs, -columns A,B"


def _unwrapped(node: Record) -> Record:
    """ChatGPT's export keeps each turn one level below its links."""
    if not is_turn(node.get("message")):
        return node
    return {key: value for key, value in (node["message"] | node).items() if key != "message"}


def _id(value: Any) -> str:
    return as_text(value, "id").removesuffix(".0")  # Pandas makes floats of a column of numbers that has a gap.


def _unscored(messages: Sequence[Message]) -> list[Message]:
    return [message._replace(scored=False) if message.scored else message for message in messages]
