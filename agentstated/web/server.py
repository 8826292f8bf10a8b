"""The viewer's listener, and the checks that every request passes first."""

import hmac
import re
import secrets
from collections.abc import Iterable
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import parse_qs
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from agentstated.errors import UsageError

ADDRESS = "127.0.0.1"
# Any port will do, since a tunnel may change it. DNS rebinding needs a name of the attacker's.
_HOST = re.compile(r"(?i)(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_COOKIE = re.compile(r"(?:^|;)\s*agentstated=([^;]*)")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    """Lets through only reads, from the browser that was given the token."""

    def __init__(self, app: WSGIApplication) -> None:
        self.token = secrets.token_urlsafe(24)
        self._app, self._cookie = app, secrets.token_urlsafe(24)
        # Browsers send a host's cookies to all of its ports, where an agent's own server may listen.
        # A path that such a server cannot guess keeps ours from it.
        self._root = f"/{secrets.token_urlsafe(9)}/"

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def start(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
            own = {name.lower() for name, _ in headers}
            added = [(name, value) for name, value in _HEADERS.items() if name.lower() not in own]
            return start_response(status, headers + added, *rest)

        def answer(status: str, text: str, *headers: tuple[str, str]) -> list[bytes]:
            start(status, [("Content-Type", "text/plain; charset=utf-8"), *headers])
            return [text.encode() + b"\n"]

        path = environ["PATH_INFO"]
        if not _HOST.fullmatch(environ.get("HTTP_HOST", "")):
            return answer("403 Forbidden", "The viewer answers only as 127.0.0.1 or localhost.")
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            return answer("405 Method Not Allowed", "The viewer is read-only.", ("Allow", "GET, HEAD"))
        if path == "/" and _among(self.token, parse_qs(environ["QUERY_STRING"]).get("token", [])):
            cookie = f"agentstated={self._cookie}; Path={self._root}; HttpOnly; SameSite=Strict"
            return answer("303 See Other", "", ("Location", self._root), ("Set-Cookie", cookie))
        known = _among(self._cookie, _COOKIE.findall(environ.get("HTTP_COOKIE", "")))
        if not (known and path.startswith(self._root)):
            return answer("403 Forbidden", "Open the link that `agentstated web` printed.")
        inner = {"SCRIPT_NAME": self._root[:-1], "PATH_INFO": path[len(self._root) - 1 :]}
        return self._app(environ | inner, start)


def _among(secret: str, offered: list[str]) -> bool:
    return any(hmac.compare_digest(secret.encode(), value.encode()) for value in offered)


class _Handler(WSGIRequestHandler):
    timeout = 60

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not logged: the first one holds the token."""

    def handle(self) -> None:
        try:
            super().handle()
        except (TimeoutError, ConnectionError):
            # Browsers open connections in advance, and drop them unused.
            return


class Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, app: WSGIApplication, port: int = 0) -> None:
        try:
            super().__init__((ADDRESS, port), _Handler)
        except OSError as error:
            raise UsageError(
                f"cannot listen on port {port} ({error.strerror}): give another --port"
            ) from None
        guard = Guard(app)
        self.set_app(guard)
        self.url = f"http://{ADDRESS}:{self.server_port}/?token={guard.token}"
