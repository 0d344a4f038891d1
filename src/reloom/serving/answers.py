"""The HTTP response to one request, in OpenAI's shapes: one object, or the chunks of a stream."""

import asyncio
import codecs
import collections
import json
import time
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from reloom.generation import replies
from reloom.generation.constraints import parser_for
from reloom.generation.job import TokenLogprob
from reloom.serving.limits import ApiError, Served
from reloom.serving.requests import Body
from reloom.serving.worker import Ending, Task, Ticket, Update, Worker

Json = dict[str, Any]
_FEWEST_CACHED = 64  # Almost any two prompts share their framing, which is not worth reporting.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the stream back.
]


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, error.headers)


class Reply(Response):
    """Hands a request to the worker, and sends what comes back until it ends or the client leaves."""

    def __init__(self, worker: Worker, body: Body, tasks: Sequence[Task], answer: "Answer") -> None:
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


class Answer:
    """Puts the updates of a request's choices into JSON."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, served: Served, tasks: Sequence[Task], choices_a_prompt: int) -> None:
        self._header = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.name}
        self._template = served.template
        self._choices, self._choices_a_prompt = len(tasks), choices_a_prompt
        self._endings: dict[int, Ending] = {}
        self._begun: set[int] = set()

    @property
    def is_complete(self) -> bool:
        return len(self._endings) == self._choices

    def note(self, update: Update) -> None:
        if update.ending:
            self._endings[update.index] = update.ending

    def whole(self, updates: Sequence[Update]) -> Json:
        in_order = sorted(updates, key=lambda update: update.index)
        choices = [self._choice(update.index, self._content(update), update.ending) for update in in_order]
        return {**self._header, "object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage()}

    def chunks(self, update: Update) -> list[Json]:
        is_first = update.index not in self._begun
        self._begun.add(update.index)
        choices = self._streamed_choices(update, is_first)
        return [{**self._header, "object": self.CHUNK_OBJECT, "choices": [choice]} for choice in choices]

    def usage_chunk(self) -> Json:
        return {**self._header, "object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, content: Json, ending: Ending | None) -> Json:
        reason = ending and self._finish_reason(index, ending.finish_reason)
        choice = {"index": index, "logprobs": None, **content, "finish_reason": reason}
        return {**choice, "prompt_was_cut": True} if ending and ending.prompt_was_cut else choice

    def _finish_reason(self, index: int, given: str) -> str:
        return given

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [self._endings[index] for index in range(0, self._choices, self._choices_a_prompt)]
        prompt, reused = sum(ending.prompt_tokens for ending in firsts), sum(ending.reused_tokens for ending in firsts)
        completion = sum(ending.completion_tokens for ending in self._endings.values())
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {**usage, "prompt_tokens_details": {"cached_tokens": reused}} if reused >= _FEWEST_CACHED else usage

    def _bytes(self, entry: TokenLogprob) -> bytes:
        return self._template.tokenizer.token_bytes(entry.token) or entry.text.encode()

    def _spelling(self, entry: TokenLogprob) -> str:
        """A token that is part of a character is spelt in bytes, as OpenAI's are."""
        piece = self._bytes(entry)
        return entry.text if entry.text.encode() == piece else "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _content(self, update: Update) -> Json:
        raise NotImplementedError

    def _streamed_choices(self, update: Update, is_first: bool) -> list[Json]:
        raise NotImplementedError


class CompletionAnswer(Answer):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, served: Served, tasks: Sequence[Task], choices_a_prompt: int) -> None:
        super().__init__(served, tasks, choices_a_prompt)
        self._decoders = [codecs.getincrementaldecoder("utf-8")(errors="replace") for _ in tasks]
        self._characters = collections.Counter[int]()
        # A constrained text is to fit, so it goes without the model's reasoning.
        self._parsers = [
            parser_for(prompt) if prompt.constraint and not given.echo else None for prompt, given in tasks
        ]

    def _content(self, update: Update) -> Json:
        parser = self._parsers[update.index]
        text = parser.push(update.text, is_last=update.ending is not None).text if parser else update.text
        return {"text": text, "logprobs": self._logprobs(update)}

    def _streamed_choices(self, update: Update, is_first: bool) -> list[Json]:
        return [self._choice(update.index, self._content(update), update.ending)]

    def _logprobs(self, update: Update) -> Json | None:
        if update.logprobs is None:
            return None
        offsets = []
        for entry in update.logprobs:
            offsets.append(self._characters[update.index])
            self._characters[update.index] += len(self._decoders[update.index].decode(self._bytes(entry)))
        return {
            "tokens": list(map(self._spelling, update.logprobs)),
            "token_logprobs": [entry.logprob for entry in update.logprobs],
            "top_logprobs": [None if entry.logprob is None else self._top(entry) for entry in update.logprobs],
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprob) -> Json:
        """The token itself is always among them. Of two with one spelling, the likelier stays."""
        top: Json = {}
        for other in (*entry.top, entry):
            top.setdefault(self._spelling(other), other.logprob)
        return top


class ChatAnswer(Answer):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, tasks: Sequence[Task], choices_a_prompt: int) -> None:
        super().__init__(served, tasks, choices_a_prompt)
        self._parsers = [parser_for(prompt) for prompt, _ in tasks]

    def _said(self, reply: replies.Reply) -> Json:
        said: Json = {"content": reply.text} | ({"reasoning_content": reply.reasoning} if reply.reasoning else {})
        return said | {"content": reply.text or None} | self._called(reply.calls) if reply.calls else said

    def _called(self, calls: list[replies.Call]) -> Json:
        return {"tool_calls": calls}

    def _finish_reason(self, index: int, given: str) -> str:
        return self._parsers[index].finish_reason(given)

    def _content(self, update: Update) -> Json:
        said = self._said(self._parsers[update.index].whole(update.text))
        return {"message": {"role": "assistant", **said, "refusal": None}, **self._logprobs(update)}

    def _streamed_choices(self, update: Update, is_first: bool) -> list[Json]:
        """The role and the finish reason get chunks of their own: some clients drop text that comes with them."""
        said = self._said(self._parsers[update.index].push(update.text, is_last=update.ending is not None))
        parts: list[tuple[object, Json, Ending | None]] = [
            (is_first, {"delta": {"role": "assistant", "content": ""}}, None),
            (any(said.values()) or update.logprobs, {"delta": said, **self._logprobs(update)}, None),
            (update.ending, {"delta": {}}, update.ending),
        ]
        return [self._choice(update.index, content, ending) for is_due, content, ending in parts if is_due]

    def _logprobs(self, update: Update) -> Json:
        """The end token is no part of a message."""
        if update.logprobs is None:
            return {}
        entries = [entry for entry in update.logprobs if entry.token not in self._template.end_ids]
        content = [{**self._entry(entry), "top_logprobs": list(map(self._entry, entry.top))} for entry in entries]
        return {"logprobs": {"content": content, "refusal": None}}

    def _entry(self, entry: TokenLogprob) -> Json:
        return {"token": self._spelling(entry), "logprob": entry.logprob, "bytes": list(self._bytes(entry))}


class LegacyChatAnswer(ChatAnswer):
    """To a request with `functions`."""

    def _called(self, calls: list[replies.Call]) -> Json:
        return {"function_call": calls[0]["function"]}

    def _finish_reason(self, index: int, given: str) -> str:
        return super()._finish_reason(index, given).replace("tool_calls", "function_call")
