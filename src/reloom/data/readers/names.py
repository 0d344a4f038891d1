"""What the name of a key or a column means. A nested key's name is its path, with dots."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Each in order of preference.
QUESTION = ("prompt", "question", "query", "q", "질문", "problem")
ASKING = ("instruction", *QUESTION, "input")
PASSAGE = ("context", "passage", "story")
TASK = ("definition", "taskdefinition", "taskprefix")  # An instruction, but only beside an `input`.
ORIGIN = ("user", "human", "source")  # A context, or only who wrote it and where.
RESPONSE = (
    "response",
    "completion",
    "answer",
    "output",
    "a",
    "reply",
    "target",
    "assistant",
    "bot",
    "답변",
    "solution",
)
TEXT = ("text", "content", "document")
CONVERSATION = ("messages", "conversation", "conversations")
MAYBE_CONVERSATION = ("chat", "dialog", "dialogue", "turns", "history")
BESIDE = {
    "system turn": ("system", "systemprompt", "sysprompt", "systemmessage", "systeminstruction", "metainstruction"),
    "earlier turns": ("history", "chathistory", "conversationhistory"),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoningcontent", "reasoning", "thinking"),
    "winner": ("winner", "betterresponseid", "preference", "preferred"),
}
VAGUE_LABELS = ("label", "correct", "feedback", "chosen", "preferred")  # They may hold a class or an option instead.
VETOES = ("rejected", "isrejected")
LABELS = {"ktotag", "desirable", "isdesirable", "iscorrect", "isgood", "issafe", "ischosen", "accepted"}
LABELS |= {*VAGUE_LABELS, *VETOES}

EXACT, DRESSED, PHRASE = range(3)  # How a name holds its word: `Answers`, `data.answerText`, `Best answer`.
_PAIRED = {*ASKING, *PASSAGE, *ORIGIN, *RESPONSE}
_WHOLE = {
    *TASK,
    *TEXT,
    *CONVERSATION,
    *MAYBE_CONVERSATION,
    *LABELS,
    *(name for names in BESIDE.values() for name in names),
}
_TEXT_OF = {"text", "content", "value", "body"}
_DRESSING = {*_TEXT_OF, "title", "message", "full", "user", "human", "assistant", "bot"}
_BAD = {"rejected", "dispreferred", "non", "bad", "incorrect", "wrong", "negative", "worse", "worst", "losing"}
_BAD |= {"hallucinated", "unsafe"}
_ABOUT = {"id", "no", "number", "index", "count", "length", "score", "type", "date", "time", "url", "link"}
_ABOUT |= {"name", "author", "tokens", "start", "end", "lang", "language", "rating"}
_RUN_TOGETHER = re.compile("(question|answer|prompt|response|input|output)(text|title|body)")  # Its case is lost.
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)")


class Meaning(NamedTuple):
    word: str = ""
    fit: int = EXACT
    variant: str = ""  # What tells it from its like: the 2 of `Question2`, or the b of `response_b`.
    scope: str = ""  # The path of the object that it belongs to.
    plural: bool = False


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _WORD_BREAK.sub(" ", name).casefold())


@functools.lru_cache(4096)
def fold(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return "".join(words(name))


def own_name(key: str) -> str:
    """The last step of a path, folded."""
    return fold(key.rpartition(".")[2])


@functools.lru_cache(4096)
def meaning(name: str) -> Meaning:
    *outer, last = name.split(".")
    if len(last) >= 50 or name.rstrip().endswith(("?", "!", ".")):
        return Meaning()
    if any(not _BAD.isdisjoint(words(step)) and _meaning(step).word == "rejected" for step in outer):
        return Meaning("rejected")
    is_part = fold(last) in _TEXT_OF or fold(last).removesuffix("s") in PASSAGE or last.isdecimal()
    if outer and is_part:  # The text of `question` is the question.
        owner = meaning(".".join(outer))
        if owner.word in (PASSAGE if _meaning(last).word in PASSAGE else {*_PAIRED, "chosen"}):
            return owner._replace(fit=max(owner.fit, DRESSED), variant=last if last.isdecimal() else owner.variant)
    return _meaning(last)._replace(scope="".join(f"{step}." for step in outer))


def _meaning(name: str) -> Meaning:
    parts, whole = words(name), fold(name)
    if whole in _WHOLE or whole.removesuffix("s") in TEXT:
        return Meaning(whole if whole in _WHOLE else whole[:-1])
    if joined := _RUN_TOGETHER.fullmatch(whole):
        parts = list(joined.groups())
    if len(parts) > 3 or not _ABOUT.isdisjoint(parts):
        return Meaning()
    is_variant = len(parts) > 1 and (parts[-1].isdecimal() or (parts[-1] in ("a", "b") and parts[0] not in _DRESSING))
    variant = parts.pop() if is_variant else ""
    stems = [part.removesuffix("s") if len(part) > 2 else part for part in parts]
    core = [stem for stem in stems if stem not in _DRESSING] or stems[:1]
    rest, plural = set(core) - {*RESPONSE, "conversation"}, stems != parts
    is_bad_answer = rest & _BAD - {"non"} and len(rest) < len(core)  # As in `Best incorrect answer`.
    if is_bad_answer or (rest & _BAD and rest <= {*_BAD, "preferred"}):
        return Meaning("rejected")
    if rest in ({"chosen"}, {"preferred"}):
        return Meaning("chosen")
    if len(core) == 1 and (core[0] in _PAIRED or (variant and core[0] == "conversation")):
        is_exact = len(stems) == 1 and not variant and core[0] not in ("problem", "solution")
        return Meaning(core[0], EXACT if is_exact else DRESSED, variant, plural=plural)
    known = [stem for stem in core if stem in _PAIRED and len(stem) > 1]
    return Meaning(known[-1], PHRASE, variant, plural=plural) if known else Meaning()


def is_paired(name: str) -> bool:
    """Whether it is a plain word for a context or a response."""
    return len(fold(name)) > 1 and fold(name) in _PAIRED and meaning(name).fit == EXACT


def is_named(key: str, name: str) -> bool:
    """Whether a user's name for a key is its path, or the end of its path."""
    steps = key.split(".")
    return key == name or any(fold(name) == fold(".".join(steps[i:])) != "" for i in range(len(steps)))


def find(name: str, keys: Sequence[str]) -> str | None:
    """The key that a flag means: by name, else by number from 1."""
    if name in keys:
        return name
    if name.isdecimal():
        return keys[int(name) - 1] if len(name) < 9 and 1 <= int(name) <= len(keys) else None
    return min((key for key in keys if is_named(key, name)), key=lambda key: fold(key) != fold(name), default=None)


def parted(wanted: Sequence[str], keys: Sequence[str]) -> list[str]:
    """A context such as `title+body` is several keys, unless it is the name of one."""
    is_several = len(wanted) == 2 and find(wanted[0], keys) is None
    return [*map(str.strip, wanted[0].split("+")), wanted[1]] if is_several else list(wanted)


def quoted(keys: Iterable[str]) -> list[str]:
    return [key if re.fullmatch(r"column \d+", key) else f"'{key}'" for key in keys]


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(name if len(name) <= 60 else f"{name[:60]}..." for name in names[:12])
    return shown + (", ..." if names[12:] else "")
