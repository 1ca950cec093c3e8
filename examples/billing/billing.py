"""The billing service. Usage is priced by the plan of its time, so order matters, and so does a repeat."""

from database import Invoice, engine, inbox
from events import InvoiceLineAdded, PlanChosen, UsageRecorded
from sqlalchemy.ext.asyncio import AsyncSession

from leveret import Context, DeadLetter, Service

CENTS_PER_UNIT = {"basic": 10, "pro": 7}


async def lifespan():
    yield
    await engine.dispose()


billing = Service("billing", order_by=lambda event: event.account, concurrency=8, lifespan=lifespan)


@billing.event()
@inbox.once
async def change_price(event: PlanChosen, session: AsyncSession) -> None:
    await session.merge(Invoice(account=event.account, cents_per_unit=CENTS_PER_UNIT[event.plan]))


@billing.event()
@inbox.once
async def charge(event: UsageRecorded, session: AsyncSession, ctx: Context) -> None:
    invoice = await session.get(Invoice, event.account, with_for_update=True)
    if invoice is None:
        raise DeadLetter(f"the account {event.account} has no plan")
    cents = event.units * invoice.cents_per_unit
    invoice.total_cents += cents
    ctx.publish(InvoiceLineAdded(account=event.account, cents=cents))
