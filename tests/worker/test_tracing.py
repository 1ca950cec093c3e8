import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from leveret import Batch, Client, Context, DeadLetter, Policy, Requeue, Retry, Service, Unroutable
from leveret.integrations.otel import Tracing
from tests.support.bus import Outcomes


class Recording(Tracing):
    def __init__(self):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = provider.get_tracer("test")
        super().__init__(provider)

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def paths(self):
        """Each span as the names from its root down."""
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}

        def path(span):
            return f"{path(spans[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, spans.values()))


async def test_one_trace_runs_through_retry_requeue_outputs_and_commands(url):
    tracing, tenants = Recording(), []
    service = Service("billing", tracing=tracing, policy=Policy(retry_delays=(0,), requeue_delays=(0,)))

    @service.event("Usage")
    async def charge(body: dict, ctx: Context):
        if ctx.attempt < 3:
            raise Retry if ctx.attempt == 1 else Requeue
        await ctx.call("billing.Price")
        ctx.publish({}, "Line", headers=ctx.headers)

    @service.command("Price")
    def price(body: None):
        with tracing.tracer.start_as_current_span("query"):
            tenants.append(baggage.get_baggage("tenant"))

    @service.event("Line")
    async def line(body: dict):
        raise DeadLetter

    outcomes = Outcomes(service)
    async with service.running(url), Client(url, tracing=tracing) as bus:
        token = context.attach(baggage.set_baggage("tenant", "acme"))
        id = await bus.publish({}, "Usage")
        context.detach(token)
        await outcomes.reach("dead")
    attempt = "send events > process events"
    assert tracing.paths() == [
        "send events",
        *[attempt] * 3,
        f"{attempt} > create events",
        f"{attempt} > create events > dead_letter events",
        f"{attempt} > create events > process events",
        f"{attempt} > send commands",
        f"{attempt} > send commands > process commands",
        f"{attempt} > send commands > process commands > create commands",
        f"{attempt} > send commands > process commands > query",
        "send events > requeue events",
    ]
    first = tracing.named("process events")[0]
    assert (first.kind, first.status.status_code, tenants) == (SpanKind.CONSUMER, StatusCode.ERROR, ["acme"])
    assert dict(first.attributes) == {
        "messaging.system": "rabbitmq",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "events:Usage",
        "messaging.rabbitmq.destination.routing_key": "Usage",
        "messaging.consumer.group.name": "billing",
        "messaging.message.id": id,
        "messaging.message.conversation_id": id,
        "leveret.attempt": 1,
        "error.type": "Retry",
    }


async def test_a_batch_links_to_each_message_and_a_failed_send_is_marked(memory_url):
    tracing = Recording()
    service = Service("billing", tracing=tracing)

    @service.event("Usage", batch=Batch(3, wait=30))
    async def store(numbers: list[int]): ...

    outcomes = Outcomes(service)
    async with service.running(memory_url), Client(memory_url, tracing=tracing) as bus:
        await bus.publish_many(range(3), "Usage")
        await outcomes.reach("handled", 3)
        with pytest.raises(Unroutable):
            await bus.send("nobody.Listens")
    [batch] = tracing.named("process events")
    assert [link.context.span_id for link in batch.links] == [
        span.context.span_id for span in tracing.named("create events")
    ]
    assert batch.attributes["messaging.batch.message_count"] == 3
    assert tracing.named("send commands")[0].attributes["error.type"] == "Unroutable"
