"""`predict`: a model's greedy answer to each of many prompts with its confidence, and the file that holds them."""

import codecs
import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from reloom.data.examples import Prompt
from reloom.data.notes import counted
from reloom.data.readers.prompts import Asked
from reloom.data.readers.values import Record
from reloom.data.sources import Source
from reloom.errors import UserError
from reloom.evaluation.answers import answer_all, require_replaceable
from reloom.evaluation.classes import calibrated
from reloom.generation.settings import Sampling
from reloom.store import ownership
from reloom.store.loading import LoadedModel

logger = logging.getLogger(__name__)

_SETTINGS = ("choices", "json_schema", "regex", "max_tokens")
_MOST_TOKENS = 512
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?%?", re.ASCII)
_SPREADSHEET_STARTS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"PK\x03\x04")


class Prediction(NamedTuple):
    text: str
    confidence: float  # From 0 to 1.


def predict(loaded: LoadedModel, prompts: Sequence[Prompt], **given: Any) -> list[Prediction]:
    """Only a model's own choices are calibrated. Any other confidence is the probability of the answer."""
    if unknown := [name for name in given if name not in _SETTINGS]:
        raise UserError(f"predict does not take {unknown[0]}. Its settings are {', '.join(_SETTINGS)}.")
    template = loaded.template
    sampling = Sampling(**{"max_tokens": _MOST_TOKENS, **given}, temperature=0, logprobs=0)
    sampling = sampling.with_stored_choices(template.choices)
    has_own_choices = bool(sampling.choices) and {*(sampling.choices or ())} == {*template.choices}
    calibration = template.calibration if has_own_choices else ()
    if not calibration:
        logger.info("Each confidence is the model's own probability of its answer, and is not calibrated.")
    jobs = answer_all(loaded, prompts, [sampling] * len(prompts))
    if cut := sum(job.is_cut for job in jobs):
        logger.warning(
            f"{counted(cut, 'answer')} did not end within {sampling.max_tokens:,} tokens. Raise -max_tokens."
        )
    confidences = calibrated([job.logprob for job in jobs], calibration)
    return [Prediction(job.text, confidence) for job, confidence in zip(jobs, confidences, strict=True)]


def require_output(out: str, source: Path) -> epath.Path:
    if Path(out).suffix.lower() not in (".csv", ".jsonl"):
        raise UserError(f"-out must end in .csv or .jsonl, and {out!r} does not. Give it such a name.")
    if Path(out).expanduser().exists() and Path(out).expanduser().samefile(source):
        raise UserError(f"-out {out} is the file that is read. Give it another name.")
    return require_replaceable(out)


def write_predictions(
    out: epath.Path, rows: Sequence[Asked], predictions: Sequence[Prediction], source: Source
) -> None:
    """There is a prediction for each row that has a prompt. Columns that the file has already keep their names."""
    keys = dict.fromkeys(key for row in rows for key in row.record)
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    added = next(new for end in endings if keys.keys().isdisjoint(new := [f"prediction{end}", f"confidence{end}"]))
    answers = ((text, round(confidence, 4)) for text, confidence in predictions)
    records = [
        row.record | dict(zip(added, next(answers) if row.prompt else (None, None), strict=True)) for row in rows
    ]
    if out.suffix.lower() == ".jsonl":
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    else:
        with source.path.open("rb") as file:  # Excel needs the mark, and it puzzles programs that did not write one.
            text = "\ufeff" * file.read(4).startswith(_SPREADSHEET_STARTS) + _table([*keys, *added], records)
    ownership.write_file(out, text.encode(errors="backslashreplace"), "-out")


def _table(keys: Sequence[str], records: Sequence[Record]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, keys))
    writer.writerows([_cell(record.get(key)) for key in keys] for record in records)
    return text.getvalue()


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
