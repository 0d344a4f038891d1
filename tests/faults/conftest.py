import shutil

import pytest

from tests.faults import commands


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with a config, pairs, and in `run` a finished run with checkpoints of steps 2 and 4."""
    home = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        commands.prepare()
        assert commands.train() == 0
    return home


@pytest.fixture
def home(trained, tmp_path, monkeypatch):
    """Moves into a copy of that folder."""
    monkeypatch.chdir(copy := shutil.copytree(trained, tmp_path / "home"))
    return copy
