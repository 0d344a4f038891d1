"""Which runs can be compared, by what measure, their order, and what a reader must be told of it."""

import dataclasses
import math
import string
from collections.abc import Callable, Hashable, Sequence

from reloom.config.spec import IN_PYTHON
from reloom.report.runs import Group, Run, Spread, groups_of, share_a_tokenizer

_TIE = 0.005  # Of a score. No run stores its own noise, so this stands for it.
_TIE_OF_SAMPLES = 0.02
_NEAR_ZERO = 0.002
_STANDARD_ERRORS = 2
_MOST_NAMES = 3


@dataclasses.dataclass(frozen=True)
class Measure:
    key: str  # A field of `Summary`.
    name: str
    form: str
    is_gain: bool = False  # Whether higher is better.


BITS = Measure("val_bits_per_byte", "Bits per byte", ".4f")
LOSS = Measure("val_loss", "Loss", ".4f")
ACCURACY = Measure("val_accuracy", "Next-token accuracy", ".1%", is_gain=True)
KL = Measure("val_kl", "KL from the teacher", ".4f")
MACRO_F1 = Measure("macro_f1", "Macro F1", ".1%", is_gain=True)
PREFERENCE = Measure("val_preference_accuracy", "Preference accuracy", ".1%", is_gain=True)
REWARD = Measure("val_reward", "Reward", ".4f", is_gain=True)
_OF_OBJECTIVE = {"dpo": PREFERENCE, "kto": PREFERENCE, "grpo": REWARD}


def measure_of(run: Run) -> Measure:
    """That of its validation curve."""
    return _OF_OBJECTIVE.get(run.objective, BITS)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Runs that were scored in the same way on the same data."""

    name: str
    runs: list[Run]

    @property
    def measure(self) -> Measure:
        """What they were all trained for, where that is narrower than predicting text."""
        if (measure := measure_of(self.runs[0])) is not BITS:
            return measure
        scored = [run.summary() for run in self.runs if run.best]
        if scored and all(summary.macro_f1 is not None for summary in scored):
            return MACRO_F1
        is_one_teacher = len({run.record.data.get("teacher") for run in self.runs}) == 1
        if scored and is_one_teacher and all(summary.val_kl is not None for summary in scored):
            return KL
        return BITS

    @property
    def is_sampled_differently(self) -> bool:
        """Validation stops at `run.eval_rows` sequences, and which those are depends on how the data was cut."""
        cuts = {(run.record.tokenizer_fingerprint, *run.validation_limits) for run in self.runs}
        return len(cuts) > 1 and any(run.validation_size[1] > math.prod(run.validation_limits) for run in self.runs)

    def places(self) -> list[list[Group]]:
        """From the best, each with the groups of seeds that tie for it. There are none unless two groups compete."""
        measure = self.measure
        trusted = [run for run in self.runs if run.best and not run.leaks and not run.is_self_scored]
        scored = [(group, spread) for group in groups_of(trusted) if (spread := group.spread(measure.key))]
        places: list[list[Group]] = []
        leader = None
        for group, spread in sorted(scored, key=lambda item: item[1].mean, reverse=measure.is_gain):
            if leader is None or not self._ties(leader, spread):
                places.append([])
                leader = spread
            places[-1].append(group)
        return places if len(scored) > 1 else []

    def _ties(self, one: Spread, other: Spread) -> bool:
        middle = (one.mean + other.mean) / 2
        margin = max(abs(middle) * (_TIE_OF_SAMPLES if self.is_sampled_differently else _TIE), _NEAR_ZERO)
        if self.measure.is_gain and 0 <= middle <= 1 and (examples := min(map(self._examples, self.runs))):
            margin = _STANDARD_ERRORS * math.sqrt(middle * (1 - middle) / examples)
        return abs(one.mean - other.mean) <= margin or (one.min <= other.max and other.min <= one.max)

    def _examples(self, run: Run) -> float:
        """About how many its share is of. In a large file that is a sample."""
        (examples, tokens), (rows, length) = run.validation_size, run.validation_limits
        if self.measure is MACRO_F1 and run.classes:
            return sum(scores["support"] for scores in run.classes["by_class"].values())
        if self.measure is MACRO_F1 or not rows:
            return examples
        return min(examples, rows if self.measure is REWARD else rows * length * examples / max(tokens, 1))


class Ranking:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        sets: list[list[Run]] = []
        for run in runs:
            joined = [own for own in sets if any(_compare(run, other) for other in own)]
            sets = [own for own in sets if own not in joined] + [[*(other for own in joined for other in own), run]]
        sets.sort(key=lambda own: min(map(runs.index, own)))
        self.comparisons = [Comparison(_letter(index), own) for index, own in enumerate(sets)]
        self._comparison = {run.name: own for own in self.comparisons for run in own.runs}
        self._places = {own.name: own.places() for own in self.comparisons}

    def comparison(self, run: Run) -> Comparison:
        return self._comparison[run.name]

    def rank(self, run: Run) -> tuple[int | None, bool]:
        """Within its comparison, and whether it shares that with others. A run has the rank of its seeds' mean."""
        rank = 1
        for place in self._places[self.comparison(run).name]:
            if any(run.name == other.name for group in place for other in group.runs):
                return rank, len(place) > 1
            rank += len(place)
        return None, False

    def verdicts(self) -> list[str]:
        verdicts = []
        for own in self.comparisons:
            if places := self._places[own.name]:
                names, where = _named(places[0]), f" in set {own.name}" * (len(self.comparisons) > 1)
                measure = own.measure.name if own.measure is KL else own.measure.name[0].lower() + own.measure.name[1:]
                tie = f"A tie{where} by {measure}: {names}. Their order may be chance."
                verdicts.append(tie if len(places[0]) > 1 else f"Best{where} by {measure}: {names}.")
        return verdicts

    def notes(self) -> list[str]:
        runs, notes = self.runs, []

        def note(concerns: Callable[[Run], object], text: str) -> None:
            if concerned := list(filter(concerns, runs)):
                notes.append(text.format(_named(concerned)))

        if len(self.comparisons) > 1:
            notes.append(
                f"Runs in different sets do not compare. {self._why_apart()} "
                "To compare them, score each with `evaluate -val` on one file."
            )
        note(lambda run: run.leaks, "Do not trust the scores of {}: a block reads the future or another example.")
        note(lambda run: run.is_self_scored, "Scored on the training data and not ranked, as none was held out: {}.")
        note(
            lambda run: run.best and run.validates_on_training_data and not run.is_self_scored,
            "Scored on the training data, which shows only how well that was memorised: {}.",
        )
        note(lambda run: not (run.best or run.is_self_scored), "No scores for {}: it has not been evaluated yet.")
        note(
            lambda run: self.comparison(run).is_sampled_differently,
            "Scored on different samples of the same data, so a gap of up to 2% is a tie: {}.",
        )
        if not share_a_tokenizer([run for run in runs if measure_of(run) is BITS]):
            notes.append("The tokenizers differ: compare bits per byte. Loss and accuracy count unlike tokens.")
        if any(run.positions for run in runs):
            note(lambda run: not run.positions, "Not scored by position, and so not in those panels: {}.")
        note(
            lambda run: run.positions and run.positions.step != run.best.get("step"),
            "The losses by position of {} are not from the best step.",
        )
        if _differ(runs, lambda run: run.positions_tokens):
            notes.append("The losses by position are of different data: they do not compare.")
        elif _differ(runs, lambda run: run.positions and run.positions.max_length):
            notes.append("The losses by position are at different lengths, so one position may stand for other tokens.")
        return notes

    def _why_apart(self) -> str:
        firsts = [own.runs[0] for own in self.comparisons]
        if len(set(map(_way_of_scoring, firsts))) > 1:
            return "They differ in what was scored: the kind of data, the objective, its reward or its starting model."
        if not share_a_tokenizer(firsts) and not all(run.record.validation_text for run in firsts):
            return "Their validation tokens differ, and a run of an earlier release has no record of the text."
        return "The validation data differ."


def _way_of_scoring(run: Run) -> Hashable:
    """A preference is a gain over the starting model, so that is part of the measure."""
    measure = measure_of(run)
    if measure is PREFERENCE:
        return run.objective, run.record.judge or (run.spec and run.spec.source)
    if measure is REWARD:
        reward = run.spec and run.spec.reward
        is_lambda = reward == f"{IN_PYTHON}:<lambda>"  # Several may share a line of code.
        return measure, run.path if is_lambda else run.record.judge or reward
    return measure, run.record.kind


def _compare(one: Run, other: Run) -> bool:
    is_same_text = one.record.validation_text and one.record.validation_text == other.record.validation_text
    are_same_tokens = one.validation and one.validation == other.validation and share_a_tokenizer([one, other])
    return bool(is_same_text or are_same_tokens) and _way_of_scoring(one) == _way_of_scoring(other)


def _letter(index: int) -> str:
    rounds, letter = divmod(index, len(string.ascii_uppercase))
    return string.ascii_uppercase[letter] + str(rounds or "")


def _differ(runs: Sequence[Run], fact: Callable[[Run], Hashable]) -> bool:
    """Among runs with one tokenizer, since another gives other tokens for the same text."""
    known = {(run.record.tokenizer_fingerprint, fact(run)) for run in runs if fact(run)}
    return len(known) > len({tokenizer for tokenizer, _ in known})


def _named(runs: Sequence[Run] | Sequence[Group]) -> str:
    more = len(runs) - _MOST_NAMES
    return ", ".join(run.name for run in runs[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
