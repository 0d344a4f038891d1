"""Keeps web pages from driving a server on loopback.

Any page that the user has open can post to 127.0.0.1, and can read the answers by pointing its own name there.
The browser then sends that page's `Origin` or `Host`, and it sends JSON to another site only if CORS allows it.
"""

import ipaddress
import re
from collections.abc import Collection

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from reloom.errors import UserError
from reloom.serving.limits import ApiError

_ANY = "*"
_PLACE = re.compile(r"(?:[a-z][a-z0-9+.-]*://)?(?P<name>[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?/?")


def host_name(given: str) -> str:
    """The name in a value of `-allow_host`, which may be a whole origin."""
    name = _ANY if given == _ANY else _name_and_port(given)[0]
    if not name:
        raise UserError(f"-allow_host {given!r} is not a host name. Give one such as chat.example.com, or '*' for any.")
    return name


class LoopbackGuard:
    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str] = (), own_name: str = "localhost") -> None:
        """`own_name` is what the server listens on. Unlike an allowed host's, its other ports are foreign."""
        self._app, self._allowed, self._own_name = app, set(allowed_hosts), _name_and_port(own_name)[0] or "localhost"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope["method"], Headers(scope=scope))
        respond = JSONResponse(error.body, error.status) if error else self._app
        await respond(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> ApiError | None:
        host, port = _name_and_port(headers.get("host", "localhost"))  # HTTP/1.0 needs none, but a browser sends it.
        if not (self._is_own(host) or self._is_allowed(host)):
            return _foreign("Host", headers["host"], host)
        for origin in headers.getlist("origin"):
            name, origin_port = _name_and_port(origin) if "://" in origin else ("", None)
            if not ((self._is_own(name) and origin_port == port) or self._is_allowed(name)):
                return _foreign("Origin", origin, name)
        if method == "POST" and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            message = "The body must be sent as JSON. Add the header `Content-Type: application/json`."
            return ApiError(415, message, code="unsupported_media_type")
        return None

    def _is_allowed(self, name: str) -> bool:
        return not self._allowed.isdisjoint({name, _ANY})

    def _is_own(self, name: str) -> bool:
        try:
            return ipaddress.ip_address(name.strip("[]")).is_loopback
        except ValueError:
            return name in ("localhost", self._own_name) or name.endswith(".localhost")


def _name_and_port(place: str) -> tuple[str, str | None]:
    """The name is empty if `place` is neither a host nor an origin."""
    match = _PLACE.fullmatch(place.lower())
    return (match["name"].removesuffix("."), match["port"]) if match else ("", None)


def _foreign(header: str, value: str, name: str) -> ApiError:
    message = (
        f"This server is for its own machine, and the request's {header} is {value!r}. "
        f"If that is your proxy or application, start the server with -allow_host {name or repr(_ANY)}."
    )
    return ApiError(403, message, code=f"foreign_{header.lower()}")
