"""OpenTelemetry spans and trace context, named as the messaging conventions ask."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from leveret.broker.properties import Entries, encode_table
from leveret.context import BatchContext, Context
from leveret.integrations import require

require("telemetry", "opentelemetry")

from opentelemetry import context as otel_context  # noqa: E402
from opentelemetry import propagate, trace  # noqa: E402
from opentelemetry.trace import Link, Span, SpanKind, StatusCode  # noqa: E402

_SETTLEMENTS = {"requeued": "requeue", "dropped": "drop", "dead": "dead_letter"}
_sending: ContextVar[Span | None] = ContextVar("leveret.sending", default=None)


class Tracing:
    """Give one to `Service(tracing=...)` and `Client(tracing=...)`. The provider defaults to the global one."""

    def __init__(self, provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("leveret", tracer_provider=provider)

    @contextmanager
    def sending(self) -> Iterator[None]:
        with self._tracer.start_as_current_span("send", kind=SpanKind.PRODUCER) as span, _noting_errors(span):
            token = _sending.set(span)
            try:
                yield
            finally:
                _sending.reset(token)

    def headers(self, exchange: str, key: str, id: str, size: int, cause: Context | None) -> Entries:
        message: dict[str, Any] = {"messaging.message.id": id, "messaging.message.body.size": size}
        carrier: dict[str, str] = {}
        if span := _sending.get():
            span.update_name(f"send {exchange}")
            span.set_attributes(_attributes("send", "send", exchange, key) | message)
            propagate.inject(carrier)
            return encode_table(carrier)
        # An output, or one of many: it is sent later, and this span stands for its making.
        ended = cause is not None and cause._outputs is None
        parent = _parent(cause) if cause and ended else otel_context.get_current()
        attributes = _attributes("create", "create", exchange, key) | message
        span = self._tracer.start_span(f"create {exchange}", parent, SpanKind.PRODUCER, attributes)
        propagate.inject(carrier, trace.set_span_in_context(span, parent))
        span.end()
        return encode_table(carrier)

    async def process(self, payload: Any, context: Context, call_next: Callable[[Any, Any], Awaitable[Any]]) -> Any:
        attributes = _received("process", "process", context) | {"leveret.attempt": context.attempt}
        creations = [_extract(item) for item in context.items]
        links = [Link(trace.get_current_span(each).get_span_context()) for each in creations]
        parent = creations[0]
        if isinstance(context, BatchContext):
            attributes["messaging.batch.message_count"], parent = len(creations), otel_context.Context()
        span = self._tracer.start_span(f"process {context.exchange}", parent, SpanKind.CONSUMER, attributes, links)
        context._trace = trace.set_span_in_context(span, parent)
        token = otel_context.attach(context._trace)  # carries the sender's baggage too
        try:
            with trace.use_span(span, end_on_exit=True), _noting_errors(span):
                return await call_next(payload, context)
        finally:
            otel_context.detach(token)

    def settled(self, context: Context, outcome: str, error: BaseException) -> None:
        name = _SETTLEMENTS[outcome]
        attributes = _received(name, "settle", context) | {"error.type": type(error).__qualname__}
        span = self._tracer.start_span(f"{name} {context.exchange}", _parent(context), SpanKind.CLIENT, attributes)
        if outcome == "dead":
            span.set_status(StatusCode.ERROR, type(error).__qualname__)
        span.end()


@contextmanager
def _noting_errors(span: Span) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        span.set_attribute("error.type", type(error).__qualname__)
        raise


def _extract(context: Context) -> otel_context.Context:
    return propagate.extract({name: value for name, value in context.headers.items() if isinstance(value, str)})


def _parent(context: Context) -> otel_context.Context:
    return getattr(context, "_trace", None) or _extract(context)


def _attributes(name: str, kind: str, exchange: str, key: str) -> dict[str, Any]:
    return {
        "messaging.system": "rabbitmq",
        "messaging.operation.name": name,
        "messaging.operation.type": kind,
        "messaging.destination.name": f"{exchange}:{key}",
        "messaging.rabbitmq.destination.routing_key": key,
    }


def _received(name: str, kind: str, context: Context) -> dict[str, Any]:
    attributes = _attributes(name, kind, context.exchange, context.key)
    attributes["messaging.consumer.group.name"] = context._scope.service
    if context.id:
        attributes |= {"messaging.message.id": context.id, "messaging.message.conversation_id": context.conversation_id}
    return attributes
