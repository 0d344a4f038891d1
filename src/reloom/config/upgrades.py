"""What the presets have gained since a release. A model that was trained without it stays as it was."""

from pathlib import Path

from reloom import resources
from reloom.config import saved
from reloom.config.statements import Binding, Config

# No preset overrides these, so leaving one out gives the preset as it was. None repeats an older value.
_UPGRADES = resources.PRESETS / "upgrades"


def is_upgrade(binding: Binding) -> bool:
    """By name, since an installed Reloom may be given a clone's copy of a preset."""
    file = Path(_file(binding))
    return file.parent.name == _UPGRADES.name and (_UPGRADES / file.name).is_file()


def as_trained(config: Config, saved_text: str) -> Config:
    """Without each upgrade of which the model's saved config has nothing."""
    trained_with = {binding.key: repr(binding.value) for binding in saved.parse(saved_text).bindings}
    in_force = [binding for binding in config.bindings if is_upgrade(binding) and config.find(binding.key) is binding]
    taken = {_file(binding) for binding in in_force if trained_with.get(binding.key) == repr(binding.value)}
    return config.where(lambda binding: not is_upgrade(binding) or _file(binding) in taken)


def _file(binding: Binding) -> str:
    return binding.where.rpartition(", line ")[0]
