"""The routes: completions, the chat page's files, and the tokenizer for clients that frame their own prompts."""

import asyncio
import re
import secrets
from importlib import resources
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from reloom.data.templates.chat import ChatTemplate
from reloom.data.templates.forms import jinja_text
from reloom.errors import UserError
from reloom.generation.settings import require_known_ids
from reloom.serving import markdown
from reloom.serving.answers import Answer, ChatAnswer, CompletionAnswer, LegacyChatAnswer, Reply, error_response
from reloom.serving.limits import ApiError, Limits, Served
from reloom.serving.requests import Body, ChatBody, CompletionBody, JsonObject, blaming
from reloom.serving.worker import Worker

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Or an upgrade could mix old modules with new.
}


def make_app(worker: Worker, served: Served, limits: Limits, key: str | None) -> FastAPI:
    name, card = served.name, served.card(limits)

    async def require_key(request: Request) -> None:
        if key is not None and not _carries_key(request, key):
            raise ApiError(
                401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.", code="invalid_api_key"
            )

    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)  # The docs pages load scripts from a CDN.
    api = APIRouter(prefix="/v1", dependencies=[Depends(require_key)])
    root, tokenizing = APIRouter(dependencies=[Depends(require_key)]), _Tokenizing(served)

    async def reply(body: Body, form: type[Answer]) -> Response:
        # A long prompt takes a while to tokenize, which must hold up neither the model nor the other connections.
        try:
            tasks = await asyncio.to_thread(body.tasks, served, limits, worker.open)
        except RecursionError:
            raise ApiError(400, "A tool, or a call's arguments, are nested too deeply.", "messages") from None
        return Reply(worker, body, tasks, form(served, tasks, body.choices_a_prompt))

    @api.post("/completions")
    async def completions(request: Request) -> Response:
        body = CompletionBody.parse(await _read_body(request, limits))
        return await reply(body, CompletionAnswer)

    @api.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = ChatBody.parse(await _read_body(request, limits))
        return await reply(body, LegacyChatAnswer if body.is_legacy else ChatAnswer)

    @root.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(tokenizing.info)

    @root.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = _TokenizeBody.parse(await _read_body(request, limits))
        return JSONResponse(await asyncio.to_thread(tokenizing.tokenize, body))

    @root.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = _DetokenizeBody.parse(await _read_body(request, limits))
        return JSONResponse(await asyncio.to_thread(tokenizing.detokenize, body))

    rendering = asyncio.Lock()  # One at a time, or they could take every thread from the prompts.

    @root.post("/markdown")
    async def render(request: Request) -> Response:
        body = _MarkdownBody.parse(await _read_body(request, limits))
        async with rendering:
            return JSONResponse(await asyncio.to_thread(markdown.elements, body.text))

    @api.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @api.get("/models/{model:path}")
    async def one_model(model: str) -> Response:
        if model != name:
            raise ApiError(404, f"There is no such model. This server has {name!r}.", "model", "model_not_found")
        return JSONResponse(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        status = "failed" if worker.failure else "ready" if worker.is_ready else "warming up"
        return JSONResponse({"status": status, **worker.load()}, 200 if status == "ready" else 503)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(UserError)
    async def refuse_input(request: Request, error: UserError) -> Response:
        return error_response(ApiError(400, str(error)))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        routes = "POST /v1/completions, POST /v1/chat/completions, GET /v1/models, POST /tokenize and GET /health"
        body = ApiError(error.status_code, f"{error.detail}. This server answers {routes}.").body
        return JSONResponse(body, error.status_code, error.headers)

    app.include_router(api)
    app.include_router(_page_routes())
    app.include_router(root)
    return app


def _carries_key(request: Request, key: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), key.encode())


async def _read_body(request: Request, limits: Limits) -> bytes:
    """Counts what arrives, since a chunked body states no length."""
    content = bytearray()
    try:
        async with asyncio.timeout(limits.body_seconds):
            async for piece in request.stream():
                content += piece
                if len(content) > limits.max_body_bytes:
                    message = f"The body is over {limits.max_body_bytes:,} bytes, this server's limit. Send less."
                    raise ApiError(413, message, code="request_too_large")
    except TimeoutError:
        raise ApiError(408, f"The body took over {limits.body_seconds:g} seconds to arrive.") from None
    except ClientDisconnect:
        raise ApiError(400, "The client closed the connection.") from None
    return bytes(content)


def _page_routes() -> APIRouter:
    router = APIRouter()
    for file in resources.files("reloom.serving").joinpath("static").iterdir():
        if media_type := _TYPES.get(PurePath(file.name).suffix):
            _add_file(router, "/" + file.name.removeprefix("index.html"), file.read_bytes(), media_type)
    return router


def _add_file(router: APIRouter, path: str, content: bytes, media_type: str) -> None:
    @router.get(path)
    async def file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)


class _MarkdownBody(JsonObject):
    text: Annotated[str, Field(max_length=markdown.LONGEST)]


class _TokenizeBody(JsonObject):
    prompt: str
    add_special_tokens: bool | None = None


class _DetokenizeBody(JsonObject):
    tokens: Annotated[list[int], Field(fail_fast=True)]


class _Tokenizing:
    """Here alone a control token's name stands for that token, so that a client can do its own framing."""

    def __init__(self, served: Served) -> None:
        self._served, self._tokenizer = served, served.template.tokenizer
        template, name, special = served.template, self._tokenizer.token_name, self._tokenizer.special
        control = {token: name(token) for token in (*self._tokenizer.control_ids, *special)}
        self._control = {text: token for token, text in control.items() if text != f"<{token}>"}  # Some have no name.
        self._names = re.compile(f"({'|'.join(map(re.escape, sorted(self._control, key=len, reverse=True)))})")
        tokens = template.tokens if isinstance(template, ChatTemplate) else {}
        # The harness gives a template its messages and nothing else.
        preamble = "".join(f"{{% set {key} = {jinja_text(text)} %}}" for key, text in tokens.items())
        self.info = {
            "bos_token": name(special.start),
            "eos_token": name(special.end),
            "pad_token": name(special.pad),
            "chat_template": preamble + template.jinja(name),
            "model_max_length": served.max_length,
        }

    def tokenize(self, body: _TokenizeBody) -> dict[str, Any]:
        tokenizer, parts = self._tokenizer, self._names.split(body.prompt)
        first, *texts = tokenizer.encode_batch(parts[::2])
        tokens = [tokenizer.special.start] if body.add_special_tokens and tokenizer.starts_text_prompts else []
        tokens += first.tolist()
        for name, ids in zip(parts[1::2], texts, strict=True):
            tokens += [self._control[name], *ids.tolist()]
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._served.max_length}

    def detokenize(self, body: _DetokenizeBody) -> dict[str, Any]:
        with blaming("tokens"):
            require_known_ids("tokens", body.tokens, self._tokenizer.vocab_size)
        return {"prompt": self._served.template.spelt(body.tokens)}
