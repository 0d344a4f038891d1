"""The routes of the chat page, whose files are in `static/`."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter
from fastapi.responses import Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Or an upgrade could mix old modules with new.
}


def page_routes() -> APIRouter:
    router = APIRouter()
    for file in resources.files("reloom.serving").joinpath("static").iterdir():
        if media_type := _TYPES.get(PurePath(file.name).suffix):
            _add_file(router, "/" + file.name.removeprefix("index.html"), file.read_bytes(), media_type)
    return router


def _add_file(router: APIRouter, path: str, content: bytes, media_type: str) -> None:
    @router.get(path)
    async def file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)
