"""A client of RabbitMQ's management API. No error here repeats a URL, which may hold a password."""

import base64
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import httpx

from leveret.broker import Url, open_broker, split_urls
from leveret.broker.interface import Broker
from leveret.broker.memory import MemoryBroker
from leveret.broker.rabbitmq import RabbitBroker
from leveret.errors import BrokerError, UsageError
from leveret.ops.inventory import EmbeddedInventory, Inventory, Policies, PolicyInfo, QueueInfo
from leveret.topology import Binding, Exchange, Route

URL_VARIABLE = "LEVERET_MANAGEMENT_URL"
PORT_OFFSET = 10000
PAGE_SIZE = 500  # the most that the broker allows
TIMEOUT = httpx.Timeout(30, connect=5)

_CURE = f"Enable it with `rabbitmq-plugins enable rabbitmq_management`, or set {URL_VARIABLE} to its address"
_NOT_TEXT = "Not UTF-8, base64 is: "
_DOWN = ("down", "crashed", "stopped", "minority")


class ManagementUnavailable(BrokerError):
    """The management API cannot be reached, or has failed."""


class ManagementRefused(ManagementUnavailable):
    """The management API refuses this user."""


@dataclass(frozen=True)
class Endpoint:
    url: str  # never holds credentials
    user: str
    password: str = field(repr=False)


def open_inventory(url: Url = None, tls: ssl.SSLContext | None = None) -> Inventory:
    """The management API of the broker at `url`, or the embedded bus's stand-in for it. Nothing connects yet."""
    broker = open_broker(url, tls)
    if isinstance(broker, MemoryBroker):
        return EmbeddedInventory(broker.bus)
    if not isinstance(broker, RabbitBroker):
        raise ManagementUnavailable(f"{broker.address} has no management API")
    nodes = broker.parameters
    first = nodes[0]
    if configured := os.environ.get(URL_VARIABLE, "").strip():
        endpoints = [_configured(each, *_login(first.credentials)) for each in split_urls(configured)]
    else:
        endpoints = [_beside(node.host, node.port, bool(node.ssl_options), *_login(node.credentials)) for node in nodes]
    return Management(endpoints, first.virtual_host, first.ssl_options.context if first.ssl_options else None)


def vhost_of(broker: Broker) -> str:
    return str(broker.parameters[0].virtual_host) if isinstance(broker, RabbitBroker) else "/"


def _login(credentials: object) -> tuple[str, str]:
    return getattr(credentials, "username", ""), getattr(credentials, "password", "")


def _beside(host: str, port: int, is_tls: bool, user: str, password: str) -> Endpoint:
    host = f"[{host}]" if ":" in host else host
    return Endpoint(f"{'https' if is_tls else 'http'}://{host}:{port + PORT_OFFSET}", user, password)


def _configured(url: str, user: str, password: str) -> Endpoint:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.path + parts.query + parts.fragment:
        raise UsageError(
            f"{URL_VARIABLE} should look like http://host:15672 or https://user:password@host/prefix; "
            "percent-encode any of @ / # ? : % in the user and password"
        )
    if parts.username:
        user, password = unquote(parts.username), unquote(parts.password or "")
    prefix = parts.path.rstrip("/").removesuffix("/api")
    return Endpoint(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{prefix}", user, password)


class Management(Inventory):
    """Every method may raise `ManagementUnavailable`. A cluster's nodes are tried in turn."""

    def __init__(self, endpoints: Sequence[Endpoint], vhost: str, tls: ssl.SSLContext | None = None) -> None:
        self.vhost = vhost
        self._endpoints = list(endpoints)
        self._in_vhost = _segment(vhost)
        self._vhost_seen = False
        # A proxy named in the environment would be handed the password.
        if tls is None:  # loading the system's certificates is slow, and plain HTTP needs none
            is_tls = any(each.url.startswith("https:") for each in endpoints)
            tls = ssl.create_default_context() if is_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._http = httpx.AsyncClient(trust_env=False, timeout=TIMEOUT, verify=tls)

    async def close(self) -> None:
        await self._http.aclose()

    async def queue(self, name: str) -> QueueInfo | None:
        found = await self.request("GET", f"queues/{self._in_vhost}/{_segment(name)}")
        if found is None and not self._vhost_seen:
            await self._list("policies")  # a 404 from something that is not the API must not read as "no such queue"
        return None if found is None else _queue(found)

    async def queues(self) -> list[QueueInfo]:
        return [_queue(each) for each in await self._pages("queues")]

    async def exchanges(self) -> list[Exchange]:
        listed = await self._pages("exchanges", disable_stats="true")
        return [Exchange(each["name"], each["type"], each["arguments"] or {}) for each in listed if each["name"]]

    async def routes(self) -> list[Route]:
        return _routes(await self._list("bindings"))

    async def routes_to(self, name: str, *, exchange: bool = False) -> list[Route]:
        path = "exchanges/{}/{}/bindings/destination" if exchange else "queues/{}/{}/bindings"
        return _routes(await self.request("GET", path.format(self._in_vhost, _segment(name))) or [])

    async def routes_from(self, exchange: str) -> list[Route]:
        path = f"exchanges/{self._in_vhost}/{_segment(exchange)}/bindings/source"
        return _routes(await self.request("GET", path) or [])

    async def unbind(self, route: Route) -> None:
        for key in await self.fingerprints(route):
            await self.request("DELETE", f"{self._between(route)}/{_segment(key)}")

    async def fingerprints(self, route: Route) -> set[str]:
        """The broker's own keys for the bindings that are listed as `route`. They tell arguments' types apart."""
        listed = await self.request("GET", self._between(route)) or []
        return {each["properties_key"] for each in listed if _routes([each]) == [route]}

    async def policies(self) -> Policies:
        return Policies(
            [_policy(each) for each in await self._list("policies")],
            [_policy(each) for each in await self._list("operator-policies")],
        )

    async def alarms(self) -> list[str]:
        # Unlike /nodes, this needs no monitoring tag.
        answer = await self.request("GET", "health/checks/alarms", expected=503) or {}
        found = [f"{each.get('resource')} on {each.get('node')}" for each in answer.get("alarms", ())]
        return found or ([str(answer.get("reason"))] if answer.get("status") == "failed" else [])

    async def version(self) -> tuple[int, ...]:
        overview = await self.request("GET", "overview", disable_stats="true") or {}
        numbers = str(overview.get("rabbitmq_version")).replace("+", "-").partition("-")[0].split(".")
        return tuple(int(each) for each in numbers if each.isdigit())

    async def request(self, method: str, path: str, *, expected: int = 200, **query: str | int) -> Any:
        """The decoded answer to a request under /api/, or None if it is empty or there is no such thing."""
        problems = []
        for endpoint in list(self._endpoints):
            try:
                return await self._request(endpoint, method, path, expected, query)
            except ManagementRefused:
                raise
            except ManagementUnavailable as error:
                problems.append(error)
                self._endpoints.remove(endpoint)
                self._endpoints.append(endpoint)
        raise problems[0]

    async def _request(self, endpoint: Endpoint, method: str, path: str, expected: int, query: Any) -> Any:
        api = f"the management API at {endpoint.url}"
        try:
            response = await self._http.request(
                method, f"{endpoint.url}/api/{path}", params=query or None, auth=(endpoint.user, endpoint.password)
            )
        except (httpx.HTTPError, httpx.InvalidURL, OverflowError, ExceptionGroup) as error:
            raise ManagementUnavailable(f"cannot reach {api} ({str(error) or type(error).__name__}). {_CURE}") from None
        status = response.status_code
        if status in (401, 403):
            raise ManagementRefused(
                f"{api} refused the user {endpoint.user!r}. It needs the management tag "
                f"(`rabbitmqctl set_user_tags USER management`) and permissions in the vhost {self.vhost!r}; "
                f"or put another login in {URL_VARIABLE}"
            )
        if status in (204, 404):
            return None
        if status not in (200, expected):
            raise ManagementUnavailable(f"{api} answered {status} to {method} /api/{path}")
        try:
            return response.json()
        except ValueError:
            raise ManagementUnavailable(f"what answers at {endpoint.url} is not the management API. {_CURE}") from None

    async def _list(self, kind: str, **query: Any) -> Any:
        listed = await self.request("GET", f"{kind}/{self._in_vhost}", **query)
        if listed is None:
            raise ManagementUnavailable(
                f"the management API at {self._endpoints[0].url} does not know the vhost {self.vhost!r}: "
                f"check the broker's URL, the user's permissions and {URL_VARIABLE}"
            )
        self._vhost_seen = True
        return listed

    async def _pages(self, kind: str, **query: Any) -> list[Any]:
        found: dict[str, Any] = {}  # by name, since pages shift when something is declared meanwhile
        page = pages = 1
        while page <= pages:
            # A page that has ceased to exist is a 400.
            answer = await self._list(kind, expected=400 if page > 1 else 200, page=page, page_size=PAGE_SIZE, **query)
            found |= {each["name"]: each for each in answer.get("items", ())}
            page, pages = page + 1, answer.get("page_count", 0)
        return list(found.values())

    def _between(self, route: Route) -> str:
        source, kind = _segment(route.binding.exchange), "e" if route.to_exchange else "q"
        return f"bindings/{self._in_vhost}/e/{source}/{kind}/{_segment(route.destination)}"


def _segment(name: str) -> str:
    if name in (".", ".."):  # however it is escaped, the path would lead somewhere else
        raise ManagementUnavailable(f"the management API cannot address anything named {name!r}")
    return quote(name, safe="", errors="surrogateescape")


def _queue(found: Any) -> QueueInfo:
    stats = found.get("message_stats") or {}
    has_counts = "messages" in found

    def count(name: str) -> int | None:
        value = found.get(name)
        return value if isinstance(value, int) else None

    def rate(name: str) -> float | None:
        return (stats.get(f"{name}_details") or {}).get("rate", 0.0 if has_counts else None)

    return QueueInfo(
        name=found["name"],
        type=found.get("type", "classic"),
        arguments=found.get("arguments") or {},
        durable=found.get("durable", True),
        exclusive=found.get("exclusive", False),
        auto_delete=found.get("auto_delete", False),
        is_down=found.get("state") in _DOWN,
        ready=count("messages_ready"),
        unacked=count("messages_unacknowledged"),
        consumers=count("consumers"),
        stuck=count("messages_dlx"),
        published=stats.get("publish"),
        in_rate=rate("publish"),
        ack_rate=rate("ack"),
    )


def _routes(listed: Any) -> list[Route]:
    return [
        Route(
            Binding(each["source"], _key(each["routing_key"]), _arguments(each["arguments"])),
            each["destination"],
            each["destination_type"] == "exchange",
        )
        for each in listed
        if each["source"]
    ]


def _key(listed: str) -> str:
    value = _value(listed)
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else listed


def _arguments(listed: Any) -> dict[str, Any]:
    return {name: _value(value) for name, value in (listed or {}).items()}


def _value(listed: Any) -> Any:
    """Undo what JSON did to an AMQP value."""
    if isinstance(listed, str) and listed.startswith(_NOT_TEXT):
        return base64.b64decode(listed.removeprefix(_NOT_TEXT))
    return None if listed == "undefined" else listed  # a void matches any value, that word included


def _policy(found: Any) -> PolicyInfo:
    return PolicyInfo(found["name"], found["pattern"], found["definition"] or {}, found["apply-to"], found["priority"])
