"""The listening socket, and the server's life from warm-up to its last answer."""

import ipaddress
import logging
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from reloom.errors import ReloomError, RunError, UserError
from reloom.serving.worker import Worker

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 600  # Bounds the wait for a client that has stopped reading its answer.
_HEAD_SECONDS = 10.0  # For a request's line and headers. Its body has `Limits.body_seconds`.


def listen(host: str, port: int, may_be_public: bool = False) -> socket.socket:
    """Comes before the model is loaded, so that a busy port is reported at once."""
    if not 0 <= port <= 65535:
        raise UserError(f"-port {port} is impossible. Give 1 to 65535, or 0 for any free port.")
    try:
        places = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(places, key=lambda place: place[0] != socket.AF_INET)
        if not (may_be_public or is_loopback(str(address[0]))):
            raise UserError(
                f"with -host {host}, anyone who can reach this machine could use the model. Require a key with "
                "$RELOOM_API_KEY or -api_key, or give -allow_anyone."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise UserError(f"cannot listen on {host}:{port}: {reason}. Choose another -port or -host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each small write waits for an ACK.
    return listener


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, worker: Worker, on_ready: Callable[[], None]) -> None:
        from reloom.compat.uvicorn_deadline import protocol_with_deadline  # Loads Trax, which `listen` must not await.

        config = uvicorn.Config(
            app,
            http=protocol_with_deadline(_HEAD_SECONDS),
            lifespan="off",
            ws="none",
            log_config=None,  # Its own would close every log handler of the process.
            log_level="warning",
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        super().__init__(config)
        self._worker = worker
        self._on_ready: Callable[[], None] | None = on_ready
        self._stop_signal = 0

    def serve_until_stopped(self, listener: socket.socket) -> int:
        """Returns the exit status, once every open request has its answer."""
        self.run([listener])
        if failure := self._worker.failure:
            if isinstance(failure, ReloomError):
                raise failure
            raise RunError(
                f"the model failed: {type(failure).__name__}: {failure}\n"
                "If it ran out of memory, lower -slots or raise -devices."
            )
        return 128 + self._stop_signal if self._stop_signal else 0

    async def main_loop(self) -> None:
        self._worker.start()
        try:
            await super().main_loop()
        except BaseException:
            self._worker.stop()
            raise

    async def on_tick(self, counter: int) -> bool:
        if self._on_ready and self._worker.is_ready:
            self._on_ready()
            self._on_ready = None
        return await super().on_tick(counter) or self._worker.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._stop_signal:
            logger.info("Stopping once the open requests are answered. A second signal stops at once.")
        try:
            await super().shutdown(sockets)
        finally:
            self._worker.stop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit, self._stop_signal = True, sig
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
