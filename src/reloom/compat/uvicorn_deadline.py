"""uvicorn waits for ever for a request's head, and for the rest of a body whose request it has already answered.

Its keep-alive timer starts only after a first answer, and any byte cancels it. It has no setting for this, so its
protocol class is extended, through the undocumented `cycle` and `on_response_complete`.
"""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def protocol_with_deadline(seconds: float) -> type[asyncio.Protocol]:
    """Closes a connection that has gone `seconds` without a request for the application to work on."""

    class Protocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._timer = self.loop.call_later(seconds, self._close_if_idle)

        def on_response_complete(self) -> None:
            self._timer.cancel()
            self._timer = self.loop.call_later(seconds, self._close_if_idle)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def _close_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return Protocol
