"""A batch must divide among the devices and micro-batches. A preset's is rounded up, and the user's own is refused."""

from pathlib import Path

from reloom import resources
from reloom.config.settings import RunConfig
from reloom.config.statements import Binding, Config, bound
from reloom.errors import UserError

_KEY, _ROUNDED = "run.batch_size", "the number of devices"


def with_even_batch(config: Config, settings: RunConfig, shards: int) -> Config:
    """`settings` are those of `config`."""
    size, unit = settings.batch_size, shards * settings.accumulate
    if size % unit == 0:
        return config
    below = size // unit * unit
    if not _is_chosen(config.find(_KEY)):
        return config + bound({_KEY: below + unit}, _ROUNDED)
    sizes = " or ".join(str(size) for size in (below, below + unit) if size)
    raise UserError(
        f"a batch of {size} sequences does not divide among {shards} device(s) "
        f"and {settings.accumulate} micro-batch(es). Use -batch_size {sizes}, or any multiple of {unit}."
    )


def rounded_from(config: Config) -> int | None:
    """The size that `with_even_batch` replaced, if it did."""
    if not (last := config.find(_KEY)) or last.where != _ROUNDED:
        return None
    return config.where(lambda binding: binding is not last).values_of("run").get("batch_size", RunConfig.batch_size)


def _is_chosen(binding: Binding | None) -> bool:
    if binding is None:
        return False
    file = Path(binding.where.rpartition(", line ")[0]).resolve()
    if file == resources.DEFAULT_CONFIG:  # In a clone, that is also the file that users edit.
        return binding.value != RunConfig.batch_size
    return not (file.suffix == ".gin" and file.is_relative_to(resources.PRESETS))
