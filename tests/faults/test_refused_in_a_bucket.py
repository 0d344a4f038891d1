"""A refusal's remedy must work wherever the run is kept, although -config reads only local files."""

import re
import shlex
import shutil

import pytest

from reloom.store.locks import LOCK_FILE
from tests.faults.commands import reloom, train
from tests.store import bucket


@pytest.mark.parametrize("folder", ["copy", "gs://mocked/run"])
def test_a_refused_resume_says_how_to_resume_and_that_works(home, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RELOOM_CACHE", str(tmp_path / "cache"))
    objects = bucket.install(tmp_path, monkeypatch.setattr)
    (home / "run" / LOCK_FILE).unlink(missing_ok=True)  # In a bucket it would be a lease to wait out.
    shutil.copytree("run", objects.local(folder) if "://" in folder else folder)
    assert train("-gin", "sizes.n_heads = 4", folder=folder) == 2
    message = capsys.readouterr().err
    assert "n_heads" in message and "-config gs://" not in message
    if "the command and the data that started it" in message:
        assert "://" in folder and train(folder=folder) == 0
    else:
        assert reloom(*shlex.split(re.search(r"(?<=reloom )train -dir .*", message)[0])) == 0
    assert "Finished at step 4" in capsys.readouterr().err
