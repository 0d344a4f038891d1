"""Real processes that meet on the loopback interface."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 600  # Only so that a hang fails the test instead of stalling the suite.


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Process:
    def __init__(self, arguments, devices=1, cwd=None, **variables):
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
            "JAX_NUM_CPU_DEVICES": str(devices),
            **variables,
        }
        self._logs = tempfile.TemporaryDirectory()
        self._out, self._err = Path(self._logs.name, "out"), Path(self._logs.name, "err")
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [sys.executable, *map(str, arguments)]
            self.popen = subprocess.Popen(command, env=environment, cwd=cwd, stdout=out, stderr=err)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def wait(self):
        return self.popen.wait(PATIENCE)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.popen.poll() is None or condition(), self.err
            assert time.monotonic() < deadline, self.err
            time.sleep(0.005)

    def freeze(self):
        self.popen.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.popen.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def assert_ends(self, status, message=""):
        assert self.wait() == status, self.err
        assert message in self.err
        assert "Traceback" not in self.err

    def close(self):
        self.popen.kill()
        self.popen.wait()
        self._logs.cleanup()


@contextlib.contextmanager
def launcher():
    """Gives a function that starts a process, and kills what is left of them afterwards."""
    with contextlib.ExitStack() as started:
        yield lambda *arguments, **options: started.enter_context(contextlib.closing(Process(arguments, **options)))
