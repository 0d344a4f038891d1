"""The routes, and the guards in front of them."""

import asyncio
import secrets

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from reloom.errors import UserError
from reloom.serving.answers import Answer, ChatAnswer, CompletionAnswer
from reloom.serving.errors import ApiError
from reloom.serving.limits import Limits
from reloom.serving.page import page_routes
from reloom.serving.reply import Reply, error_response
from reloom.serving.requests import Body, ChatBody, CompletionBody
from reloom.serving.served import Served
from reloom.serving.tokenizing import DetokenizeBody, TokenizeBody, Tokenizing
from reloom.serving.worker import Worker


def make_app(worker: Worker, served: Served, limits: Limits, key: str | None) -> FastAPI:
    name, card = served.name, served.card(limits)

    async def require_key(request: Request) -> None:
        if key is not None and not _carries_key(request, key):
            raise ApiError(
                401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.", code="invalid_api_key"
            )

    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)  # The docs pages load scripts from a CDN.
    api = APIRouter(prefix="/v1", dependencies=[Depends(require_key)])
    root, tokenizing = APIRouter(dependencies=[Depends(require_key)]), Tokenizing(served)

    async def reply(body: Body, form: type[Answer]) -> Response:
        # A long prompt takes a while to tokenize, which must hold up neither the model nor the other connections.
        tasks = await asyncio.to_thread(body.tasks, served, limits, worker.open)
        return Reply(worker, body, tasks, form(served, len(tasks), body.choices_a_prompt))

    @api.post("/completions")
    async def completions(request: Request) -> Response:
        body = CompletionBody.parse(await _read_body(request, limits))
        return await reply(body, CompletionAnswer)

    @api.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = ChatBody.parse(await _read_body(request, limits))
        return await reply(body, ChatAnswer)

    @root.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(tokenizing.info)

    @root.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = TokenizeBody.parse(await _read_body(request, limits))
        return JSONResponse(await asyncio.to_thread(tokenizing.tokenize, body))

    @root.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = DetokenizeBody.parse(await _read_body(request, limits))
        return JSONResponse(await asyncio.to_thread(tokenizing.detokenize, body))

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
    app.include_router(page_routes())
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
