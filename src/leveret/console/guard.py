"""What every request passes before it reaches a page or the API."""

import hmac
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from leveret.errors import UsageError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
REQUEST_BYTES = 2 * 1024 * 1024
CSRF_HEADER = "x-leveret-csrf"

_TOKEN = re.compile("[!-~]{16,256}")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::\d{1,5})?")
_SIGNED_IN = "leveret.signed_in"
_FOR_SIGNING_IN = ("/static/console.css", "/static/icon.svg")
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


class Access:
    """Who may come in, by which names, and whether they may change anything."""

    def __init__(self, token: str, hosts: Iterable[str], read_only: bool) -> None:
        if not isinstance(token, str) or not _TOKEN.fullmatch(token):
            raise UsageError("the console's token must be 16 to 256 ASCII characters, with no spaces")
        if isinstance(hosts, str):
            raise UsageError("hosts is a list of names, not one string")
        self.token = token
        self.hosts = {*LOOPBACK, *map(_allowed, hosts)}
        self.read_only = read_only
        # Derived, so that neither a page nor a cookie gives the token away.
        self.session, self.csrf, name = (
            hmac.new(token.encode(), purpose, "sha256").hexdigest() for purpose in (b"session", b"csrf", b"name")
        )
        self.cookie = f"leveret-{name[:8]}"  # browsers share cookies among a host's ports


class Guard:
    def __init__(self, app: ASGIApp, access: Access, refuse: Callable[[Request, Exception], Response]) -> None:
        self._app = app
        self._access = access
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, headers = Request(scope), dict(_HEADERS)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = "no-cache" if route_path(request).startswith("/static/") else "no-store"
                added = [(name.encode(), value.encode()) for name, value in headers.items()]
                message["headers"] = [*message["headers"], *added, (b"cache-control", caching.encode())]
            await send(message)

        try:
            self._check_source(request)
            if self._signs_in(request):
                headers["set-cookie"] = self._cookie(request)
                scope[_SIGNED_IN] = True
            elif not (_only_reads(request) and route_path(request) in _FOR_SIGNING_IN):
                self._check_caller(request)
                scope[_SIGNED_IN] = True
            if self._access.read_only and not _only_reads(request):
                raise HTTPException(403, "This console is read-only.")
            if int(request.headers.get("content-length") or 0) > REQUEST_BYTES:
                raise _too_large()
        except HTTPException as error:
            await self._refuse(request, error)(scope, receive, send_guarded)
        else:
            await self._app(scope, _capped(receive), send_guarded)

    def _check_source(self, request: Request) -> None:
        """The name rules out DNS rebinding. Another site may link to a page, and nothing more."""
        host = request.headers.get("host", "").lower()
        if _name_in(host) not in self._access.hosts:
            raise HTTPException(421, "The console does not answer to this host name. Add it with --allow-host.")
        origin = request.headers.get("origin")
        is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_link = request.headers.get("sec-fetch-dest") == "document" and _only_reads(request)
        if (is_foreign and not is_link) or (origin and origin.lower() not in (f"http://{host}", f"https://{host}")):
            raise HTTPException(403, "Another site sent this request. A proxy must pass on the Host header.")

    def _signs_in(self, request: Request) -> bool:
        return _only_reads(request) and _same(request.query_params.get("token", "").strip(), self._access.token)

    def _check_caller(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _same(token.strip(), self._access.token):
            return
        if not _same(request.cookies.get(self._access.cookie, ""), self._access.session):
            how = "Open the link that the console printed, or send the header Authorization: Bearer TOKEN."
            raise HTTPException(401, f"The console needs its token. {how}", {"www-authenticate": "Bearer"})
        if not (_only_reads(request) or _same(request.headers.get(CSRF_HEADER, ""), self._access.csrf)):
            raise HTTPException(403, "This request did not come from one of the console's pages. Reload the page.")

    def _cookie(self, request: Request) -> str:
        # Lax, so that a link to a dead letter works from a chat or an alert.
        cookie = f"{self._access.cookie}={self._access.session}; Path={prefix(request) or '/'}; HttpOnly; SameSite=Lax"
        return f"{cookie}; Secure" if request.scope["scheme"] == "https" else cookie


def prefix(request: Request) -> str:
    """Where the app is mounted, for links."""
    return quote(_root(request))


def route_path(request: Request) -> str:
    return str(request.scope["path"]).removeprefix(_root(request))


def is_signed_in(request: Request) -> bool:
    return _SIGNED_IN in request.scope


def _root(request: Request) -> str:
    return str(request.scope.get("root_path", "")).rstrip("/")


def _allowed(host: str) -> str:
    if name := _name_in(host.lower()) or _name_in(f"[{host.lower()}]"):
        return name
    raise UsageError(f"an allowed host is a name or an address, such as ops.example.com, not {host!r}")


def _name_in(host: str) -> str | None:
    found = _HOST.fullmatch(host)
    return (found[1] or found[2]) if found else None


def _only_reads(request: Request) -> bool:
    return request.method in ("GET", "HEAD")


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _too_large() -> HTTPException:
    return HTTPException(413, f"A request may be {REQUEST_BYTES // 2**20} MiB at most: use the command line for this.")


def _capped(receive: Receive) -> Receive:
    """For a body that does not state its length."""
    size = 0

    async def capped() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > REQUEST_BYTES:
            raise _too_large()
        return message

    return capped
