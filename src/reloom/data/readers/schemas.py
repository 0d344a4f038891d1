"""The table of schemas, and what the name of a key means. A nested key's name is its path, with dots."""

import collections
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

EXACT, DRESSED, PHRASE = range(3)  # How a name holds its word: `Answers`, `data.answerText`, `Best answer`.


class Schema(NamedTuple):
    """A slot lists names in order of preference, and after `=` the kinds of value that fit (see `rows.kind`)."""

    name: str
    contexts: Sequence[str]  # The first that fits is used. Its slots are joined in order, and `?` makes one optional.
    response: str  # With no context, a document or a whole conversation.
    needs: str = ""  # Further slots that must be there.
    fit: int = DRESSED  # The loosest name that the response may have.


QUESTION = "prompt|question|query|q|질문|problem"
PASSAGE = "context|passage|story"
TASK = "definition|taskdefinition|taskprefix"
ORIGIN = "user|human|source"  # A context, or only who wrote it and where.
RESPONSE = "response|completion|answer|output|a|reply|target|assistant|bot|답변|solution|chosen"
TEXT = "text|content|document"
MESSAGES = "messages|conversation"
CHAT = "chat|dialog|dialogue|turns|history|talk"
OPTIONS = "option|choice|alternative|candidate|ending|answerchoice|answeroption"
CLASS = "label|category|class|intent|tag|sentiment|topic|emotion|polarity|classification"
PATTERNS = "pattern|utterance|example|phrase|trainingphrase|sample|trigger"
SPEAKER = "speaker|speakername|character|charactername|sender|sendername|role"
LINE = "line|linetext|playerline|utterance|speech|spokenwords|message|msg"
_MARKED = "correct|correctanswer|correctoption|correctchoice|correctindex|correctanswerindex|answerindex|answeridx"
_KEY = f"answer|answerkey|{_MARKED}|label|gold|key|cop|target|solution|output|response|completion"
_SAID = f"{TEXT}|value|sentence|transcript|fulltext|quote|body"
_SCALAR = "text|empty|role|flag|labelled"
_TALK = "turns|open|labelled|speech|exchanges|texts"

_INSTRUCTED = [f"instruction {PASSAGE}? {QUESTION} input?", f"instruction input? {PASSAGE}?"]
_ASKED = [*_INSTRUCTED, f"{PASSAGE}? {QUESTION} input?", f"{TASK}? {PASSAGE}? input"]
_IMPLIED = ["context", f"{PASSAGE}? {TEXT}", f"{PASSAGE}? {ORIGIN}", PASSAGE]
_QUIZ = [f"instruction? {PASSAGE}|article|paragraph|premise? {QUESTION}|stem input?", *_ASKED]
_QUIZ += [f"ctx|sentence|premise|goal|{PASSAGE}|{TEXT}"]

SCHEMAS = (  # The first that fits is used.
    Schema("preference", [*_ASKED, f"{MESSAGES}|{CHAT}=open", *_IMPLIED], "chosen", "rejected"),
    Schema("preference", [], "chosen=turns|labelled", "rejected?"),
    Schema("quiz", _QUIZ, f"{_KEY}=text|texts|role|empty", f"{OPTIONS}=texts|records|object|exchanges", PHRASE),
    Schema("quiz", _QUIZ, f"{_MARKED}=text", "answers=texts"),
    Schema("quiz", _QUIZ[:-1], f"{OPTIONS}=records"),
    Schema("intents", [f"{PATTERNS}|text=texts", "patterns=empty"], RESPONSE),
    Schema("intents", [f"{QUESTION}|input=texts"], RESPONSE, "tag|intent"),
    Schema("intents", [f"{PATTERNS}=texts"], f"{CLASS}={_SCALAR}"),
    Schema("conversation", [], f"{MESSAGES}=turns", "problem"),
    Schema("pairs", [f"instruction {PASSAGE}? user|human input?"], "assistant|bot"),
    Schema("Alpaca", _INSTRUCTED, "response|completion|output", fit=EXACT),
    Schema("completions", [f"{PASSAGE}? prompt input?"], "response|completion", fit=EXACT),
    Schema("pairs", _ASKED, RESPONSE, fit=EXACT),
    Schema("pairs", [f"{MESSAGES}|{CHAT}=open"], RESPONSE, fit=PHRASE),
    Schema("conversation", [], f"{MESSAGES}={_TALK}"),
    Schema("conversations", [], f"{MESSAGES}|{CHAT}=lists"),
    Schema("pairs", _ASKED, RESPONSE),
    Schema("pairs", ["context", f"{PASSAGE}? {ORIGIN}"], "target|assistant|bot", fit=EXACT),
    Schema("pairs", _IMPLIED, RESPONSE, fit=EXACT),
    Schema("reply tree", ["role|speaker|sender", "from|author=role"], f"{_SAID}|parts|{LINE}", "{id} {parent}"),
    Schema("script", [f"{SPEAKER}={_SCALAR}", "from|type=role"], f"{_SAID}|{LINE}|dialogue|dialog={_SCALAR}"),
    Schema("script", ["user"], f"text={_SCALAR}", "ts"),  # Slack's export.
    Schema("documents", [], f"{TEXT}=text|role|flag|labelled|texts|turns|open"),
    Schema("pairs", [*_ASKED, *_IMPLIED], RESPONSE, fit=PHRASE),
    Schema("script", ["name|actor|char|player|person|who|author|from|user"], f"{LINE}|dialogue|dialog=text|role|empty"),
    Schema("conversation", [], f"{CHAT}={_TALK}"),
    Schema("conversation", [], "*=turns|open|labelled"),
    Schema("documents", [], f"{TEXT}=empty"),
)
BESIDE = {  # What any example with an answer may have.
    "system turn": "system|systemprompt|sysprompt|systemmessage|systeminstruction|metainstruction",
    "earlier turns": "history|chathistory|conversationhistory",
    "tools": "tools|functions",
    "reasoning": "reasoningcontent|reasoning|thinking",
    "winner": "winner|betterresponseid|preference|preferred",
    "grounds": "article|paragraph|document|text|evidence|background|history=text",
}
LINKS = {"id": "messageid|id|uuid", "parent": "parentid|parent|parentmessageid|parentmessageuuid|replyto"}
JUDGES = {  # Keys that may say whether a record is learnt, by how surely they do.
    "split": "split|set|subset|partition|datasplit|datasetsplit|splitname|dataset",
    "veto": "rejected|bad|wrong|incorrect|flagged|disliked|downvoted|thumbsdown|unsafe|deleted",
    "verdict": "ktotag|desirable|good|safe|accepted|approved|thumb|thumbs|thumbsup|like|liked|upvoted|helpful|verdict",
    "label": "label|chosen|preferred",
    "rating": r"\w*(rating|score|reward|feedback)|stars|quality|helpfulness|correctness|weight|vote|reaction|correct",
    "status": "status|review|evaluation|judge?ment|result|outcome|grade|annotation",
}
_SCENE = re.compile(
    "(conversation|conv|dialogue|dialog|chat|session|thread|ticket|season|episode|act|scene)(id|no|number)?"
)
_OPTION = re.compile(r"(option|choice|opt|op|answer|ans|ending|sol|alternative|(?=[a-j]$))([a-j]|\d\d?)")
_RIVALS = "response|completion|answer|output|reply|solution"

_PAIRED = {*f"instruction|input|{QUESTION}|{PASSAGE}|{ORIGIN}|{RESPONSE}".split("|")} - {"chosen"}
_TEXT_OF = {"text", "content", "value", "body"}
_DRESSING = {*_TEXT_OF, "title", "message", "full", "user", "human", "assistant", "bot"}
_BAD = {"rejected", "dispreferred", "non", "bad", "incorrect", "wrong", "negative", "worse", "worst", "losing"}
_BAD |= {"hallucinated", "unsafe"}
ABOUT = {"id", "no", "number", "index", "count", "length", "score", "type", "date", "time", "url", "link"}
ABOUT |= {"name", "author", "tokens", "start", "end", "lang", "language", "rating"}
_RUN_TOGETHER = re.compile("(question|answer|prompt|response|input|output)(text|title|body)")  # Its case is lost.
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)")
_NAMES = 1 << 15  # Remembered, which is more than a table may have columns.


class Layout(NamedTuple):
    """A schema as it fits some keys."""

    name: str
    context: tuple[str, ...]
    response: str
    needs: tuple[str, ...] = ()  # The rejected answer, the options, or the scene.
    beside: tuple[tuple[str, str], ...] = ()  # Each use, and its key.
    judges: tuple[tuple[str, str], ...] = ()
    questions: tuple[str, ...] = ()  # Several keys that could each be the question. The context has one.
    responses: tuple[str, ...] = ()  # Several that could each be the response.
    is_buried: bool = False  # Whether it was found only inside an object of some other name.


class Meaning(NamedTuple):
    word: str = ""
    fit: int = EXACT
    variant: str = ""  # What tells it from its like: the 2 of `Question2`, or the b of `response_b`.
    scope: str = ""  # The path of the object that it belongs to.
    plural: bool = False
    own: str = ""  # Its folded name, unless it only stands for the object that holds it.


@functools.lru_cache(1024)
def match(keys: tuple[str, ...], kinds: tuple[str, ...] = (), base: str = "") -> Layout | None:
    """Without `kinds` all values are text. `base` is the path of the list that the record came from."""
    every = dict(zip(keys, kinds or ["text"] * len(keys), strict=True))
    open_ = {key: kind for key, kind in every.items() if _is_in_the_open(key, base)}
    for shape in [open_, every] if len(open_) < len(every) else [open_]:
        index = _Index(shape, base)
        if layout := next(filter(None, map(index.fit, SCHEMAS)), None):
            return with_judges(layout._replace(is_buried=shape is not open_), keys)
    return None


def select(wanted: Sequence[str], keys: Sequence[str], name: str = "columns") -> Layout | None:
    """Just the keys that -columns or -turns asks for. Judges still count, so that a bad answer is not learnt."""
    found = [find(name, keys) for name in parted(wanted, keys)]
    if not all(key is not None for key in found):
        return None
    named = tuple(map(str, found))
    layout = Layout(name, named[:1], named[1], named[2:]) if name == "script" else Layout(name, named[:-1], named[-1])
    return with_judges(layout, keys)


def with_judges(layout: Layout, keys: Iterable[str]) -> Layout:
    used = {*layout.context, layout.response, *layout.needs}
    return layout._replace(judges=tuple((kind, key) for key in keys if key not in used and (kind := judge(key))))


class _Index:
    """A record's keys by their words."""

    def __init__(self, kinds: Mapping[str, str], base: str) -> None:
        self._kinds, self._base = kinds, base
        self._options = _option_columns(kinds)
        self._keys: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
        for key in kinds:
            name = meaning(key)
            if not (name.own == "a" and key in self._options):
                for word, fit in {name.word: name.fit, name.own: EXACT, _singular(name.own): EXACT, "*": 0}.items():
                    self._keys[word].append((fit, key))

    def find(self, slot: str, fit: int = DRESSED, near: Sequence[str] = ()) -> list[str]:
        """Best first. With `near`, only keys in the object of one of those, or in one around it."""
        words, _, kinds = slot.rstrip("?").partition("=")
        found = [
            (own_fit, self._level(key), meaning(key).plural, place, key)
            for place, word in enumerate(words.split("|"))
            for own_fit, key in self._keys.get(word, ())
            if own_fit <= fit and (not kinds or self._kinds[key] in kinds.split("|"))
            if not near or any(owner.startswith(meaning(key).scope) for owner in near)
        ]
        return list(dict.fromkeys(entry[-1] for entry in sorted(found, key=lambda entry: entry[:-1])))

    def fit(self, schema: Schema) -> Layout | None:
        needs = self._filled(schema.needs.format_map(LINKS), DRESSED, ())
        if needs is None and schema.needs.startswith(OPTIONS):
            needs = self._options or None
        taken = set(needs or ())
        responses = [key for key in self.find(schema.response, schema.fit) if key not in taken]
        if needs is None or not responses or ("rejected" in schema.needs and self._kinds[responses[0]] == "flag"):
            return None
        response = responses[0]
        forms = (self._filled(form, max(schema.fit, DRESSED), [response]) for form in schema.contexts)
        context = next((form for form in forms if form and response not in form), [])
        if schema.contexts and not context:
            return None
        if schema.name == "script":
            return Layout(schema.name, tuple(context), response, scene_keys(self._kinds))
        layout = Layout(schema.name, tuple(context), response, tuple(needs))
        if schema.name in ("intents", "reply tree"):
            return layout
        if schema.name == "quiz":
            return layout._replace(beside=tuple(entry for entry in self._beside(layout) if entry[0] == "system turn"))
        rivals = self.find(_RIVALS, schema.fit) if schema.name == "pairs" else responses
        questions = [key for key in self.find(QUESTION) if any(_are_alike(key, asked) for asked in context)]
        return layout._replace(
            beside=self._beside(layout),
            questions=tuple(questions) if questions[1:] and "instruction" not in map(word_of, context) else (),
            responses=self._rivals(response, [*rivals, *responses], schema.response.startswith("*")),
        )

    def _filled(self, form: str, fit: int, owners: Sequence[str]) -> list[str] | None:
        slots = form.split()
        required = {slot: self.find(slot, fit)[:1] for slot in slots if not slot.endswith("?")}
        if not all(required.values()):
            return None
        near = [*owners, *(key for [key] in required.values())]
        return list(
            dict.fromkeys(key for slot in slots for key in required.get(slot) or self.find(slot, near=near)[:1])
        )

    def _beside(self, layout: Layout) -> tuple[tuple[str, str], ...]:
        used = [layout.response, *layout.context]
        slots = list(BESIDE.items())
        opening = layout.context[0] if layout.context else layout.response
        if self._kinds[opening] in _TALK.split("|"):  # Unless the turns quote these, they brief them.
            briefings = ["instruction", PASSAGE, TEXT] if layout.context else ["instruction", PASSAGE]
            slots += [("briefing", f"{slot}=text") for slot in briefings]
        return tuple((use, key) for use, slot in slots for key in self.find(slot, EXACT, used)[:1] if key not in used)

    def _rivals(self, response: str, others: Sequence[str], of_any_name: bool) -> tuple[str, ...]:
        own = meaning(response)

        def is_rival(key: str) -> bool:
            other = meaning(key)
            if (other.fit, self._level(key)) != (own.fit, self._level(response)) and not of_any_name:
                return False
            if other.word == own.word:
                return other.scope != own.scope or "" != other.variant != own.variant != ""
            return of_any_name or (is_one_of(key, _RIVALS) and is_one_of(response, _RIVALS) and not other.plural)

        rivals = [key for key in dict.fromkeys(others) if key != response and is_rival(key)]
        return (response, *rivals) if rivals else ()

    def _level(self, key: str) -> int:
        """A record's own keys come before those that it inherits, and those before the keys of its objects."""
        scope = meaning(key).scope
        return -len(scope) if self._base.startswith(scope) else scope.count(".")


def _are_alike(key: str, other: str) -> bool:
    one, two = meaning(key), meaning(other)
    return is_one_of(other, QUESTION) and (one.variant, one.scope) == (two.variant, two.scope)


def _is_in_the_open(key: str, base: str) -> bool:
    scope = meaning(key).scope
    return base.startswith(scope) or all(map(is_paired, scope.removeprefix(base).split(".")[:-1]))


def _option_columns(keys: Iterable[str]) -> list[str]:
    """Such as `A`, `B` and `C`, or `choice0` and `choice1`, in their order."""
    stems, names = collections.defaultdict(list), set()
    for key in keys:
        names.add(name := own_name(key))
        if found := _OPTION.fullmatch(name):
            stems[found[1], found[2].isdecimal()].append((found[2].zfill(2), key))
    if "answer" in names:  # Beside it, `answer2` is a further answer.
        stems.pop(("answer", True), None)
    columns = max((sorted(found) for found in stems.values()), key=len, default=[])
    return [key for _, key in columns] if columns[1:] and columns[1][0] in ("0b", "01", "02") else []


@functools.lru_cache(_NAMES)
def judge(key: str) -> str | None:
    """What sort of judge a name may be. `feedback.value` is named by its object."""
    steps = [step for step in map(words, key.split(".")) if step not in (["value"], ["type"])] or [[]]
    name = re.sub(
        r"^((is|was|user|human|answer|response|review|overall|final) )+| (type|value)$", "", " ".join(steps[-1])
    )
    if name == "chosen" and steps[-1] != [name]:
        return "verdict"
    return next((kind for kind, names in JUDGES.items() if re.fullmatch(names, name.replace(" ", ""))), None)


def scene_keys(keys: Iterable[str]) -> tuple[str, ...]:
    scenes = [key for key in keys if _SCENE.fullmatch(own_name(key.rstrip(".")))]
    return tuple(key for key in scenes if own_name(key) not in ("dialogue", "dialog"))


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _WORD_BREAK.sub(" ", name).casefold())


@functools.lru_cache(_NAMES)
def fold(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return "".join(words(name))


def own_name(key: str) -> str:
    return fold(key.rpartition(".")[2])


def word_of(key: str) -> str:
    return meaning(key).word


@functools.lru_cache(_NAMES)
def is_one_of(key: str, slot: str) -> bool:
    name = meaning(key)
    return not {name.word, name.own, _singular(name.own)}.isdisjoint(slot.split("|"))


def is_paired(key: str) -> bool:
    """Whether it is a name for a context or a response."""
    return meaning(key).word in _PAIRED and meaning(key).fit < PHRASE


@functools.lru_cache(_NAMES)
def meaning(name: str) -> Meaning:
    *outer, last = name.split(".")
    if len(last) >= 50 or len(outer) > 100 or name.rstrip().endswith(("?", "!", ".")):
        return Meaning()
    if any(_meaning(step).word == "rejected" for step in outer):
        return Meaning("rejected")
    is_passage = _singular(fold(last)) in PASSAGE.split("|")
    if outer and (is_passage or fold(last) in (*_TEXT_OF, "stem", "messages") or last.isdecimal()):
        owner = meaning(".".join(outer))  # The text of `question` is the question.
        if owner.word in (PASSAGE.split("|") if is_passage else {*_PAIRED, "chosen"}):
            variant = last if last.isdecimal() else owner.variant
            return owner._replace(fit=max(owner.fit, DRESSED), variant=variant, own="")
    return _meaning(last)._replace(scope="".join(f"{step}." for step in outer), own=fold(last))


def _meaning(name: str) -> Meaning:
    joined = _RUN_TOGETHER.fullmatch(fold(name))
    parts = list(joined.groups()) if joined else words(name)
    if len(parts) > 3 or not ABOUT.isdisjoint(parts) or any(fold(name) in slot.split("|") for slot in BESIDE.values()):
        return Meaning("chosen" * (fold(name) == "preferred"))
    is_variant = len(parts) > 1 and (parts[-1].isdecimal() or (parts[-1] in ("a", "b") and parts[0] not in _DRESSING))
    variant = parts.pop() if is_variant else ""
    stems = list(map(_singular, parts))
    core = [stem for stem in stems if stem not in _DRESSING] or stems[:1]
    rest, plural = set(core) - {*RESPONSE.split("|")[:-1], "conversation"}, stems != parts
    is_bad_answer = rest & _BAD - {"non"} and len(rest) < len(core)  # As in `Best incorrect answer`.
    if is_bad_answer or (rest & _BAD and rest <= {*_BAD, "preferred"}):
        return Meaning("rejected")
    if rest in ({"chosen"}, {"preferred"}):
        return Meaning("chosen")
    if len(core) == 1 and (core[0] in _PAIRED or (variant and core[0] == "conversation")):
        return Meaning(core[0], EXACT if len(stems) == 1 and not variant else DRESSED, variant, plural=plural)
    known = [stem for stem in core if stem in _PAIRED and len(stem) > 1]
    return Meaning(known[-1], PHRASE, variant, plural=plural) if known else Meaning()


def _singular(word: str) -> str:
    return word.removesuffix("s") if len(word) > 2 else word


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
