"""A minimal client of RabbitMQ's management API."""

import base64
import json as jsonlib
import urllib.error
import urllib.request
from urllib.parse import unquote, urlsplit

MANAGEMENT_PORT_OFFSET = 10000

_WITHOUT_HTTP_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ManagementError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def amqp_address(url):
    parts = urlsplit(url)
    return parts.hostname, parts.port or (5671 if parts.scheme == "amqps" else 5672)


class Management:
    """Logs in with the credentials in `management_url` if it has any, or else with those in `broker_url`."""

    def __init__(self, broker_url, management_url=None):
        host, port = amqp_address(broker_url)
        host = f"[{host}]" if ":" in host else host
        api = urlsplit(management_url or f"http://{host}:{port + MANAGEMENT_PORT_OFFSET}")
        login = api if api.username else urlsplit(broker_url)
        credentials = unquote(f"{login.username or 'guest'}:{login.password or 'guest'}")
        self._authorization = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        self.url = api._replace(netloc=api.netloc.rpartition("@")[2]).geturl().rstrip("/")

    def request(self, method, path, json=None):
        """Return the decoded reply, or None if it is empty. The path's leading `/api/` is optional."""
        url = f"{self.url}/api/{path.lstrip('/').removeprefix('api/')}"
        body = None if json is None else jsonlib.dumps(json).encode()
        headers = {"Authorization": self._authorization, "Content-Type": "application/json"}
        request = urllib.request.Request(url, body, headers, method=method.upper())
        try:
            with _WITHOUT_HTTP_PROXY.open(request, timeout=60) as response:
                return jsonlib.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            with error:
                reason = error.read().decode(errors="replace")
            raise ManagementError(error.code, f"{method} {url} gave {error.code}: {reason}") from None
