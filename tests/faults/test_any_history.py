"""The quick form. `python -m benchmarks.histories` is the long one."""

import pytest

from tests.faults import commands
from tests.faults.user import User

pytestmark = pytest.mark.integration


def test_whatever_befalls_a_run_the_user_gets_the_right_model_or_a_refusal_and_keeps_their_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands.prepare()
    user = User(seed=0)
    while not user.runs[0].steps:
        user.act("train")
    user.act("fine_tune", user.llama)
    for action in user.chance.sample(["train", "export", "reimport", "damage", "damage", "leave_a_file"] * 2, 12):
        user.act(action)
    assert user.tally["kills"] and user.tally["right reads"]
