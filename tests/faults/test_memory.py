from unittest import mock

import pytest

from reloom.errors import UserError
from reloom.training.trainer import require_room


def test_a_containers_limit_counts_as_the_machines_memory(tmp_path, monkeypatch):
    limit, trainer = tmp_path / "memory.max", mock.Mock(state_bytes=lambda: 10**8, temporary_bytes=lambda: 0)
    trainer.compiled.memory_analysis.return_value = None
    monkeypatch.setattr("reloom.training.trainer._CONTAINER_LIMITS", (tmp_path / "absent", limit))
    monkeypatch.setattr("psutil.swap_memory", lambda: mock.Mock(total=0))
    limit.write_text("max\n")
    require_room(trainer)
    limit.write_text("200000000\n")
    with pytest.raises(UserError, match=r"needs 0\.4 GB, and this machine has 0\.2"):  # On four devices.
        require_room(trainer)
