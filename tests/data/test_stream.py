import itertools
import threading

import pytest

from reloom.cli.progress import show_progress
from reloom.data import notes
from reloom.data.sequences import prefetch


def test_items_come_in_order_and_are_made_ahead():
    third_made = threading.Event()

    def make(index):
        if index == 7:
            third_made.set()
        return index

    with prefetch(make, 5) as stream:
        assert next(stream) == 5
        assert third_made.wait(60)
        assert list(itertools.islice(stream, 3)) == [6, 7, 8]


def test_an_error_arrives_in_its_turn_and_closing_ends_the_thread():
    threads = set()
    stream = prefetch(lambda index: threads.add(threading.current_thread()) or 1 // (1 - index), 0)
    assert next(stream) == 1
    with pytest.raises(ZeroDivisionError):
        next(stream)
    stream.close()
    assert list(stream) == []
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize(("terminal", "shown"), [(False, "Reading: 1.0 of 4.0 MB"), (True, "25%")])
def test_slow_work_shows_progress(terminal, shown, monkeypatch, capsys):
    monkeypatch.setattr(notes, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    show_progress()
    with notes.progress("Reading", 4_000_000) as advance:
        advance(1_000_000)
    assert shown in capsys.readouterr().err


def test_work_with_nothing_to_count_shows_its_seconds(monkeypatch, caplog):
    for name in ("_QUIET_SECONDS", "_LINE_SECONDS", "_TICK_SECONDS"):
        monkeypatch.setattr(notes, name, 0)
    logged = threading.Event()
    monkeypatch.setattr(notes.logger, "filters", [lambda record: logged.set() or True])
    with caplog.at_level("INFO", notes.logger.name), notes.ticking("Exporting"):
        assert logged.wait(60)
    assert "Exporting: 1 seconds" in caplog.text
