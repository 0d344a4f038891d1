"""Forwards to `evaluation.answers.Samples`, until training/job.py calls that."""

from collections.abc import Mapping

from reloom.data.prepare import Prepared
from reloom.evaluation.answers import Samples
from reloom.store.run_folder import RunFolder
from reloom.training.plan import Plan


def _samples(plan: Plan, data: Prepared) -> Samples:
    return Samples(plan.model, data.template, data.val, plan.settings.samples, bool(plan.settings.init_from))


def base_answers(plan: Plan, data: Prepared) -> dict[str, str]:
    return _samples(plan, data).answers(plan.trainer.weights)


def final_samples(plan: Plan, data: Prepared, folder: RunFolder, base: Mapping[str, str]) -> list[dict[str, str]]:
    return _samples(plan, data).write_best(folder.path, plan.trainer.placed, base)
