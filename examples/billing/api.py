"""The web API. Each change commits together with its event, whether or not the broker is up."""

from contextlib import asynccontextmanager
from typing import Annotated

from database import Account, Invoice, Usage, engine, outbox, sessions
from events import Plan, PlanChosen, UsageRecorded
from fastapi import Body, FastAPI, HTTPException, Path
from sqlalchemy.dialects.postgresql import insert

Name = Annotated[str, Path(pattern=r"^[\w.-]{1,64}$")]


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with outbox.relay(engine):
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.put("/accounts/{account}", status_code=202)
async def choose_plan(account: Name, plan: Annotated[Plan, Body(embed=True)]) -> None:
    upsert = insert(Account).values(name=account, plan=plan)
    async with sessions.begin() as session:
        await session.execute(upsert.on_conflict_do_update(index_elements=["name"], set_={"plan": plan}))
        outbox.publish(session, PlanChosen(account=account, plan=plan))


@app.put("/accounts/{account}/usage/{reference}", status_code=202)
async def record_usage(account: Name, reference: Name, units: Annotated[int, Body(embed=True, gt=0, le=10**9)]) -> None:
    async with sessions.begin() as session:
        # The lock comes before the event, so one account's events are written in the order of their commits.
        if not await session.get(Account, account, with_for_update=True):
            raise HTTPException(404, "no such account")
        known = await session.get(Usage, (account, reference))
        if known is None:
            session.add(Usage(account=account, reference=reference, units=units))
            outbox.publish(session, UsageRecorded(account=account, units=units), id=f"{account}/{reference}")
        elif known.units != units:
            raise HTTPException(409, "this reference has another amount")


@app.get("/accounts/{account}/invoice")
async def read_invoice(account: Name) -> dict[str, int]:
    async with sessions() as session:
        invoice = await session.get(Invoice, account)
    return {"total_cents": invoice.total_cents if invoice else 0}
