"""The HTTP response to one request. It holds the request's place with the worker for as long as the client stays."""

import asyncio
import json
from collections.abc import Sequence

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from reloom.serving.answers import Answer, Json
from reloom.serving.errors import ApiError
from reloom.serving.requests import Body
from reloom.serving.worker import Task, Ticket, Update, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the stream back.
]


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, error.headers)


class Reply(Response):
    def __init__(self, worker: Worker, body: Body, tasks: Sequence[Task], answer: Answer) -> None:
        super().__init__()
        self._worker, self._answer = worker, answer
        self._sends_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._inbox: asyncio.Queue[Update | ApiError] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._ticket = Ticket(tasks, bool(body.stream), self._deliver)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            self._worker.submit(self._ticket)
            updates = [await self._next_update()]  # Until the first one, a failure can still have its own status.
            if self._ticket.is_streamed:
                await self._stream(updates[0], send)
                return
            while not self._answer.is_complete:
                updates.append(await self._next_update())
            response: Response = JSONResponse(self._answer.whole(updates))
        except ApiError as error:
            response = error_response(error)
        finally:
            watcher.cancel()
            self._worker.withdraw(self._ticket)
        await response(scope, receive, send)

    def _deliver(self, update: Update | ApiError) -> None:
        self._loop.call_soon_threadsafe(self._inbox.put_nowait, update)

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.withdraw(self._ticket)
        self._inbox.put_nowait(ApiError(400, "The client closed the connection."))

    async def _next_update(self) -> Update:
        update = await self._inbox.get()
        if isinstance(update, ApiError):
            raise update
        self._answer.note(update)
        return update

    async def _stream(self, first: Update, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        chunks = self._answer.chunks(first)
        try:
            while not self._answer.is_complete:
                if self._inbox.empty():  # Updates that are already here share one write.
                    await send({"type": "http.response.body", "body": self._events(chunks), "more_body": True})
                    chunks = []
                chunks += self._answer.chunks(await self._next_update())
            chunks += [self._answer.usage_chunk()] if self._sends_usage else []
        except ApiError as error:
            chunks.append(error.body)
        await send({"type": "http.response.body", "body": self._events(chunks) + b"data: [DONE]\n\n"})

    def _events(self, chunks: Sequence[Json]) -> bytes:
        """ASCII alone, since some clients also split lines at U+2028 and its kin."""
        blank = {"usage": None} if self._sends_usage else {}
        return "".join(f"data: {json.dumps(blank | chunk, separators=(',', ':'))}\n\n" for chunk in chunks).encode()
