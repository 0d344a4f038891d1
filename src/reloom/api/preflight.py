"""Checks every run of a sweep before the first begins, so that a slip does not cost a night."""

from collections.abc import Mapping, Sequence

import jax

from reloom.api.flags import config_from
from reloom.api.grid import Point
from reloom.config import session, statements
from reloom.config.settings import tokenizer_options
from reloom.errors import UserError
from reloom.training.plan import make_plan


def check_points(points: Sequence[Point], devices: Sequence[jax.Device] | None = None) -> dict[str, Mapping[str, str]]:
    """Returns the bindings in force in each run. A fine-tune has none until its source is read."""
    planned: dict[str, Mapping[str, str]] = {}
    idle, configs = set(points[0].bindings), set()
    for point in points:
        try:
            config = config_from(point.flags)
            configs.add(repr([(binding.key, binding.value) for binding in config.bindings]))
            if config.values_of("run").get("init_from"):
                with session.in_force(config):  # It checks the names.
                    planned[point.name], idle = {}, set()
            else:
                plan = make_plan(config, tokenizer_options(config).vocab_size, devices=devices)
                planned[point.name] = plan.bindings
                idle &= {binding.key for binding in plan.ignored}
        except UserError as error:
            raise UserError(f"in the run {point.name}: {_as_given(str(error), point)}") from None
    if idle:
        raise UserError(f"no run of the sweep reads {min(idle)}. Vary a setting that `reloom train -dry_run` lists.")
    if len(configs) < len(points) and (macros := [key for key in points[0].bindings if "." not in key]):
        raise UserError(
            f"varying {' and '.join(macros)} gives runs that are the same. "
            "Name a setting in two parts, as in run.steps, or a macro that the config uses."
        )
    return planned


def changes_since(config_text: str, planned: Mapping[str, str]) -> list[str]:
    """Where a finished run's saved config differs from what it would be given now."""

    def values(text: str) -> dict[str, object]:
        return {binding.key: binding.value for binding in statements.parse(text + "\n", "config.gin").bindings}

    old, new = values(config_text), values("\n".join(f"{key} = {value}" for key, value in planned.items()))
    return [f"{key} = {old[key]!r}, not {value!r}" for key, value in new.items() if old.get(key, value) != value]


def _as_given(message: str, point: Point) -> str:
    for key, value in point.bindings.items():
        message = message.replace(f"-gin {f'{key} = {value!r}'!r}", "-vary")
    return message
