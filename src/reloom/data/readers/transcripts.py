"""Text that holds turns: what a chat template has rendered, and messengers' exports."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from reloom.data.readers import files
from reloom.data.readers.files import Table, TextFile
from reloom.data.readers.values import Record, as_number

_TOKENS = (  # Each opens a turn, and its group says whose.
    r"<\|im_start\|>(\w+)(?:<\|im_sep\|>)?",  # ChatML
    r"<\|(?:start_header_id|header_start|start_of_role)\|>(\w+)<\|(?:end_header_id|header_end|end_of_role)\|>",  # Llama
    r"<start_of_turn>(\w+)",  # Gemma
    r"<\|start\|>(?:assistant<\|channel\|>)?(\w+)<\|message\|>",  # Harmony
    r"<\|START_OF_TURN_TOKEN\|><\|([A-Z]+)_TOKEN\|>",  # Command R
    r"(?i)<[|｜](system|user|assistant|prompter|human|bot|tool|observation)[|｜]>",  # Zephyr, Phi-3, DeepSeek
    r"(?:\[|<<)(/?INST|/?SYS|SYSTEM_PROMPT)(?:\]|>>)",  # Llama 2, Mistral
)
_LABELS = (  # The first are Anthropic's and Glaive's.
    r"(?:\A\s*+|(?<!\n)\n\n++| ?<\|endoftext\|>\s*+)(Human|Assistant|USER|ASSISTANT|FUNCTION RESPONSE): ?",
    r"### ?(System|Human|User|Assistant|Instruction|Input|Context|Response|Question|Answer)(?::|\n)",  # Alpaca, Guanaco
    r"<(human|bot)>:",
    r"GPT4 Correct (User|Assistant):",  # OpenChat
    r"(?:^|(?<=\s)|(?<=</s>))(SYSTEM|USER|ASSISTANT):",  # Vicuna
    r"(?m)^(System|Human|User|Assistant|AI|Bot|Customer|Agent): ",
)
_MARKERS = [re.compile(pattern) for pattern in (*_TOKENS, *_LABELS)]
_ASKS = ("user", "human", "prompter", "customer", "inst", "/sys", "instruction", "input", "context", "question")
_ANSWERS = ("assistant", "model", "bot", "chatbot", "ai", "agent", "/inst", "response", "answer", "final")
_SIDES = dict.fromkeys(_ASKS, "user") | dict.fromkeys(_ANSWERS, "assistant")
_SIDES |= {"sys": "system", "system_prompt": "system"}
_BEGIN = r"<s>|<bos>|<BOS_TOKEN>|<[|｜](?:begin.of.(?:text|sentence)|startoftext|endoftext)[|｜]>|\[gMASK\]|<sop>"
_END = r"</s>|<eos>|<end_of_turn>|\[/SYSTEM_PROMPT\]|<[|｜](?:im_end|eo[tm](?:_id)?|return|(?i:end)[\w▁]*)[|｜]>"
_PREAMBLE = r"(?:Below is an instruction|A chat between)[^\n]{0,300}?(?:request|questions)\."
_OPENING = re.compile(rf"(?:\s*+({_BEGIN}))*+\s*+(?:{_PREAMBLE}\s*+)?")
_ENDING = re.compile(rf"(?:{_END}|{_BEGIN})\Z")
MAY_HAVE_TURNS = re.compile(r"\s*+(?:[<\[#]|Below is an|A chat between|GPT4|[A-Z][A-Za-z]+: )")

_DATE = r"\d{1,4}[./년年-] ?\d{1,2}[./월月-] ?\d{1,4}[.일日]?|\w{3,9}\.? \d{1,2}, \d{4}|\d{1,2} \w{3,9}\.? \d{4}"
_TIME = r"(?:[^\W\d]{2,5}\.? ?)?\d{1,2}[:.h]\d\d(?:[:.]\d\d)?(?: ?[AaPp]\.? ?[Mm]\.?| ?Uhr)?"
_STAMP = rf"(?:(?:{_DATE}),?(?:  ?|T))?{_TIME}(?:,? (?:{_DATE}))?"
_NAME, _SAID = r"(?P<speaker>[^:\t\n]{1,60}?)", r"(?P<text>.*)"
_LOGS = [  # A message's first line. One that has no speaker is the program's own.
    re.compile(pattern)
    for pattern in (
        rf"[\[(]{_STAMP}[\])] (?:- )?(?:{_NAME} ?:(?: |$))?{_SAID}",  # WhatsApp on iOS, Telegram, Pidgin
        rf"{_STAMP}(?: [-–—] |, |: | )(?:{_NAME} ?:(?: |$))?{_SAID}",  # WhatsApp on Android, KakaoTalk on a phone
        rf"\[{_NAME}\] \[{_TIME}\] {_SAID}",  # KakaoTalk on a computer
        rf"{_TIME}\t{_NAME}?\t{_SAID}",  # LINE
        rf"\[?{_STAMP}\]? (?:<[ @+]?{_NAME}> )?{_SAID}",  # IRC
        rf"{_NAME} [\[(]{_STAMP}[\])]: {_SAID}",
    )
]
_DAY = re.compile(rf"-{{5,}} .* -{{5,}}|(?:\w+, )?(?:{_DATE}) ?(?:\(\w+\)|\w+요일|\w+day)|\w+, (?:{_DATE})")
_PLACEHOLDER = re.compile(
    r"<[^<>]+ [^<>]+>|\u200e.*|(image|video|audio|sticker|GIF|document|Contact card) omitted|.*\(file attached\)|null"
    r"|(This message was|You) deleted( this message)?\.?|Missed (voice|video) call|\[(Photo|Sticker|Video|File)\]"
    r"|사진( \d+장)?|동영상|이모티콘|삭제된 메시지입니다\.|<\w*[^\x00-\x7f]\w*>"
)
_EDITED = re.compile(r" ?\u200e?<This message was edited>$")
_INVISIBLE = dict.fromkeys(map(ord, "\u200f\u202a\u202c")) | dict.fromkeys(map(ord, "\u202f\xa0"), " ")
_LEVELS = {"INFO", "DEBUG", "WARN", "WARNING", "ERROR", "TRACE"}  # A server's log is no chat.


def turns_kind(text: str) -> str | None:
    """'turns' for special tokens, 'open' if the answer is still to come, and 'labelled' for plain words."""
    if not (MAY_HAVE_TURNS.match(text) and (marker := _marker(text))):
        return None
    if marker.pattern in _LABELS:
        return "labelled"
    return "turns" if without_ending(marker.split(text)[-1]) else "open"


def split_turns(text: str) -> Iterator[tuple[str, str, Record]]:
    """Each turn's speaker, its text, and its reasoning."""
    marker = _marker(text)
    assert marker
    opening, *parts = marker.split(text[_OPENING.match(text).end() :])  # type: ignore[union-attr]
    turns = [("system", opening), *zip(map(str.lower, parts[::2]), parts[1::2], strict=True)]
    held, thought = "", Record()
    for place, (name, said) in enumerate(turns, 1):
        is_verbatim = marker.pattern == _LABELS[0] and not _ENDING.search(said.rstrip()[-40:])
        said = "\n\n".join(filter(None, [held, said if is_verbatim else without_ending(said)]))
        held = said if place < len(turns) and turns[place][0] in ("input", "context") else ""
        if name == "analysis":
            thought = {"reasoning_content": said}
        elif said and not held:
            yield _SIDES.get(name, name), said, thought
            thought = {}


def without_ending(text: str) -> str:
    end = len(text := text.strip())
    while found := _ENDING.search(text, max(0, end - 40), end):
        end = found.start()
        while end and text[end - 1].isspace():
            end -= 1
    return text[:end]


def _marker(text: str) -> re.Pattern[str] | None:
    """Text that merely speaks of markers does not start with one, or lacks a side."""
    opening = _OPENING.match(text)
    assert opening
    text = text[opening.end() :]
    for marker in _MARKERS:
        has_system = opening[1] and marker.pattern in _TOKENS  # It may follow the first token with no marker.
        is_first = has_system or marker.match(text)
        if is_first and {"user", "assistant"} <= {_SIDES.get(name.lower()) for name in marker.findall(text)}:
            return marker
    return None


def log_table(file: TextFile) -> Table | None:
    """The records of a text file that is a messenger's export, or rendered conversations."""
    if file.options.guess or any(name.isdecimal() for name in file.options.wanted):
        return None
    if turns_kind(file.head) in ("turns", "open"):
        return Table(file, "rendered conversations", _rendered(file))
    lines = [_plain(line[:300]) for line in file.head.split("\n", 200)[:200] if line.strip()]
    for pattern in _LOGS if any(pattern.match(line) for line in lines[:10] for pattern in _LOGS) else ():
        speakers = [found["speaker"] for line in lines if (found := pattern.match(line)) and found["speaker"]]
        is_chat = len(speakers) > max(1, len(lines) / 5) and len(set(speakers)) <= max(3, len(speakers) / 2)
        has_cells = all("\t" in found["text"] for line in lines[:3] if (found := pattern.match(line)))
        if is_chat and not has_cells and _LEVELS.isdisjoint(speakers):
            return _script(file, _logged(file, pattern))
    return None


def export_table(file: TextFile, export: Record) -> Table | None:
    """The messages of one chat, as Telegram, Messenger and Discord's exporter save them in JSON."""
    messages = export.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    marks = ({"from", "date", "type"}, {"sender_name", "timestamp_ms"}, {"author", "timestamp", "type"})
    is_export = any(mark <= message.keys() for message in messages[:100] for mark in marks)
    if not is_export or not {*file.options.wanted} <= {"speaker", "text"}:
        return None

    def records() -> Iterator[tuple[int, Record]]:
        for message in sorted(messages, key=lambda message: as_number(message.get("timestamp_ms")) or 0):
            who = message.get("from") or message.get("sender_name") or message.get("author")
            said = message.get("text") or message.get("content") or ""
            texts = [_export_text(value, "sender_name" in message) for value in (who, said)]
            if all(texts) and message.get("type") in (None, "message", "Generic", "Default", "Reply"):
                yield 1, {"speaker": texts[0], "text": texts[1]}
            else:
                file.tally(1, "Notices and messages without text skipped")

    return _script(file, records())


def _export_text(value: Any, is_escaped_by_byte: bool = False) -> str:
    if isinstance(value, list):
        return "".join(map(_export_text, value))
    if isinstance(value, dict):
        return _export_text(value.get("text") or value.get("name"))
    with contextlib.suppress(UnicodeError):  # Messenger writes each byte of UTF-8 as a character.
        return str(value or "").encode("latin-1").decode() if is_escaped_by_byte else str(value or "")
    return str(value)


def _script(file: TextFile, records: Iterator[tuple[int, Record]]) -> Table:
    return Table(file, "a messenger's export", records, turns=() if file.options.wanted else ("speaker", "text"))


def _plain(line: str) -> str:
    return line if line.isascii() else line.translate(_INVISIBLE).lstrip("\u200e")


def _logged(file: TextFile, pattern: re.Pattern[str]) -> Iterator[tuple[int, Record]]:
    def message(start: int, speaker: str | None, lines: list[str]) -> Iterator[tuple[int, Record]]:
        text = _EDITED.sub("", "\n".join(lines).strip())
        if speaker and text and not _PLACEHOLDER.fullmatch(text):
            yield start, {"speaker": speaker.strip("~ \u200e"), "text": text}
        elif text:
            file.tally(start, "Notices and placeholders for pictures or deleted messages skipped")

    start, speaker, lines = 1, None, list[str]()
    for number, line in file.sound_lines():
        if (found := pattern.match(_plain(line))) or _DAY.fullmatch(line):
            yield from message(start, speaker, lines)
            start, speaker, lines = number, found and found["speaker"], [found["text"]] if found else []
        else:
            lines.append(line)
    yield from message(start, speaker, lines)


def _rendered(file: TextFile) -> Iterator[tuple[int, Record]]:
    """A conversation starts as the first one does: with a token that begins a text, a system turn, or a blank line."""
    marker, start, size, lines = _marker(file.head), 1, 0, list[str]()
    assert marker
    for number, line in file.sound_lines():
        found = marker.match(line)
        is_after_end = len(lines) > 1 and not lines[-1].strip() and _ENDING.search(lines[-2].rstrip()[-40:])
        name = found[1].lower() if found else ""
        is_start = re.match(_BEGIN, line) or name == "system" or (_SIDES.get(name) == "user" and is_after_end)
        if is_start and turns_kind(text := "\n".join(lines)):
            yield start, {"text": text}
            start, size, lines = number, 0, []
        lines.append(line)
        if (size := size + len(line)) > files.MAX_LINE:
            raise file.too_long(start)
    yield start, {"text": "\n".join(lines)}
