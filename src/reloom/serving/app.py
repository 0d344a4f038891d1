"""The routes, and the guards in front of them."""

import asyncio
import secrets

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from reloom.serving.answers import ChatAnswer, CompletionAnswer
from reloom.serving.errors import ApiError
from reloom.serving.limits import Limits
from reloom.serving.page import page_routes
from reloom.serving.reply import Reply, error_response
from reloom.serving.requests import ChatBody, CompletionBody
from reloom.serving.served import Served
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

    @api.post("/completions")
    async def completions(request: Request) -> Response:
        body = CompletionBody.parse(await _read_body(request, limits))
        tasks = body.tasks(served, limits)
        echoes = [str(prompt) if body.echo else "" for prompt, _ in tasks]
        return Reply(worker, body, tasks, CompletionAnswer(name, echoes, body.choices_a_prompt))

    @api.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = ChatBody.parse(await _read_body(request, limits))
        tasks = body.tasks(served, limits)
        return Reply(worker, body, tasks, ChatAnswer(name, len(tasks), body.choices_a_prompt))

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

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        routes = "POST /v1/completions, POST /v1/chat/completions, GET /v1/models and GET /health"
        body = ApiError(error.status_code, f"{error.detail}. This server answers {routes}.").body
        return JSONResponse(body, error.status_code, error.headers)

    app.include_router(api)
    app.include_router(page_routes())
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
