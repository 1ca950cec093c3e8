"""The service: for each change, fetch the record and cache it."""

import os
from dataclasses import dataclass

from leveret import Context, Drop, Service

from .processor import Processor, open_processor
from .writer import Writer, open_writer

KINDS = {"customer", "order"}


@dataclass
class RecordChanged:
    kind: str
    id: int


@dataclass
class Stages:
    processor: Processor
    writer: Writer


async def open_stages():
    async with (
        open_processor(os.environ["WAREHOUSE_URL"]) as processor,
        open_writer(os.environ["REDIS_URL"]) as writer,
    ):
        yield Stages(processor, writer)


enrichment = Service("enrichment", lifespan=open_stages)


@enrichment.event()
async def enrich(change: RecordChanged, ctx: Context) -> None:
    if change.kind not in KINDS:
        raise Drop(f"records of the kind {change.kind!r} are not cached")
    record = await ctx.state.processor.fetch(change.kind, change.id)
    await ctx.state.writer.write(f"{change.kind}:{change.id}", record)
