import contextlib
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

from reloom.store import files


def test_threads_share_one_alias_of_an_odd_name(tmp_path, monkeypatch):
    (folder := tmp_path / "run (1)").mkdir()
    both, make = threading.Barrier(2), tempfile.TemporaryDirectory

    def make_together(**options):
        with contextlib.suppress(threading.BrokenBarrierError):
            both.wait(0.1)
        return make(**options)

    monkeypatch.setattr(tempfile, "TemporaryDirectory", make_together)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(files.plain_alias, [files.locate(folder)] * 2)
    assert first == second and first.is_dir()
