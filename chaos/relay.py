"""The service under fire. It relays each order under the default policy, and no order is bad."""

import asyncio

from leveret import Context, Requeue, Service

SLOW_EVERY = 50
REQUEUED_EVERY = 100


async def pass_on(order: dict, ctx: Context) -> None:
    number = order["number"]
    if number % REQUEUED_EVERY == 0 and ctx.attempt == 1:
        # 1.5 s passes through two delay queues, and the default through one.
        raise Requeue("not yet", delay=1.5 if number % (2 * REQUEUED_EVERY) else None)
    if number % SLOW_EVERY == 1:
        await asyncio.sleep(0.2)  # so that acks go out of order, and a kill finds work half done
    ctx.publish({"order": ctx.id, "attempt": ctx.attempt}, key="relayed")


async def ack_first(payload, ctx, call_next):
    """The mistake that the ledger must catch. The public API offers no way to make it."""
    ctx._delivery.channel.ack(ctx._delivery)
    return await call_next(payload, ctx)


sound = Service("relay", concurrency=64)
acks_early = Service("relay", concurrency=64, middleware=[ack_first])
for service in (sound, acks_early):
    service.event("order")(pass_on)
