"""A throwaway virtual host, with plain pika helpers that see the broker independently of Leveret."""

import os
import secrets
from contextlib import ExitStack, suppress
from urllib.parse import quote, urlsplit

import pika
from pika.exceptions import AMQPError

from tests.support.management import Management, ManagementError, amqp_address


class Vhost:
    def __init__(self, broker_url):
        self.name = f"leveret-test-{secrets.token_hex(6)}"
        self.url = urlsplit(broker_url)._replace(path=f"/{self.name}").geturl()
        self._management = Management(broker_url, _configured_management_url(broker_url))
        self._cleanup = ExitStack()
        self._connection = None
        self._channel = None

    def __enter__(self):
        with ExitStack() as cleanup:
            self.api("PUT", "vhosts/{vhost}", {})
            cleanup.callback(self._delete, "vhosts/{vhost}")
            cleanup.callback(self._disconnect)
            self._permit(pika.URLParameters(self.url).credentials.username, ".*", ".*", ".*")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def api(self, method, path, json=None):
        """Call the management API, as in `api("GET", "queues/{vhost}/orders")`."""
        return self._management.request(method, path.replace("{vhost}", self.name), json)

    def add_user(self, configure=".*", write=".*", read=".*", password=None):
        """Return this vhost's URL for a new user with these permissions."""
        user = f"{self.name}-{secrets.token_hex(3)}"
        password = secrets.token_hex(8) if password is None else password
        self.api("PUT", f"users/{user}", {"password": password, "tags": ""})
        self._cleanup.callback(self._delete, f"users/{user}")
        self._permit(user, configure, write, read)
        parts = urlsplit(self.url)
        address = parts.netloc.rpartition("@")[2]
        return parts._replace(netloc=f"{user}:{quote(password, safe='')}@{address}").geturl()

    def channel(self):
        """Return a blocking channel with publisher confirms, the same one for as long as it stays open."""
        if not self._still_connected():
            parameters = pika.URLParameters(self.url)
            # Nothing serves this connection between calls, so it would miss its heartbeats.
            parameters.heartbeat = 0
            parameters.blocked_connection_timeout = 30
            self._connection = pika.BlockingConnection(parameters)
            self._channel = None
        if not (self._channel and self._channel.is_open):
            self._channel = self._connection.channel()
            self._channel.confirm_delivery()
        return self._channel

    def publish(self, exchange, key, body, **properties):
        self.channel().basic_publish(exchange, key, body, pika.BasicProperties(**properties))

    def depth(self, queue):
        """Count the ready messages; those that a consumer holds are not among them."""
        return self.channel().queue_declare(queue, passive=True).method.message_count

    def consumers(self, queue):
        return self.channel().queue_declare(queue, passive=True).method.consumer_count

    def drain(self, queue):
        """Remove the ready messages, and return each as (method, properties, body)."""
        channel = self.channel()
        return list(iter(lambda: channel.basic_get(queue, auto_ack=True), (None, None, None)))

    def queues(self):
        return sorted(queue["name"] for queue in self.api("GET", "queues/{vhost}?disable_stats=true"))

    def _permit(self, user, configure, write, read):
        permissions = {"configure": configure, "write": write, "read": read}
        self.api("PUT", f"permissions/{self.name}/{quote(user, safe='')}", permissions)

    def _delete(self, path):
        try:
            self.api("DELETE", path)
        except ManagementError as error:
            if error.status != 404:
                raise

    def _still_connected(self):
        if not (self._connection and self._connection.is_open):
            return False
        # A blocking connection learns that it was closed only when it reads.
        with suppress(AMQPError):
            self._connection.process_data_events(0)
        return self._connection.is_open

    def _disconnect(self):
        if self._still_connected():
            with suppress(AMQPError):
                self._connection.close()


def _configured_management_url(broker_url):
    """When LEVERET_TEST_URL names a broker, LEVERET_MANAGEMENT_URL belongs to it and not to private ones."""
    given_url = os.environ.get("LEVERET_TEST_URL")
    if given_url and amqp_address(given_url) != amqp_address(broker_url):
        return None
    return os.environ.get("LEVERET_MANAGEMENT_URL")
