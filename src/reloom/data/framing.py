"""How ids are put before a model. Training and generation both come through here."""

from collections.abc import Iterable, Mapping, Sequence

from reloom.data.tokenizer import Tokenizer

TURN_SYMBOL = "/b"


def frame_prompt(tokenizer: Tokenizer, ids: Iterable[int], kind: str) -> list[int]:
    """What precedes the first token to predict. `kind` is 'pairs' or 'text'."""
    special, ids = tokenizer.special, list(ids)
    if kind == "pairs":
        return [special.start, *ids, special.sep]
    if kind != "text":
        raise ValueError(f"kind must be 'pairs' or 'text', not {kind!r}")
    return [special.start, *ids] if tokenizer.starts_text_prompts or not ids else ids


def turn_break(symbols: Mapping[str, str] | None) -> str:
    return TURN_SYMBOL if symbols and TURN_SYMBOL in symbols else " | "


def join_turns(tokenizer: Tokenizer, turns: Sequence[str]) -> str:
    """Makes one context of a conversation's turns so far."""
    return turn_break(tokenizer.symbols).join(turns)
