"""A publisher's process. It sends numbered orders as far as it is allowed, and writes down each confirmed id."""

import asyncio
import logging
import sys
from pathlib import Path

from leveret import Client, PartlyPublished

BATCH = 500
PADDING = "x" * 200


async def publish(url, name, total, folder):
    allowance, sent = folder / f"{name}.allowance", 0
    with open(folder / f"{name}.confirmed", "w") as confirmed:
        async with Client(url, name=name) as bus:
            while sent < total:
                numbers = range(sent, min(sent + BATCH, int(allowance.read_text())))
                if not numbers:
                    await asyncio.sleep(0.02)
                    continue
                orders = [{"number": number, "padding": PADDING} for number in numbers]
                try:
                    results = await bus.publish_many(orders, "order", id=lambda order: f"{name}:{order['number']}")
                except PartlyPublished as error:
                    logging.error("%s", error)
                    results = error.results
                confirmed.writelines(f"{result}\n" for result in results if isinstance(result, str))
                confirmed.flush()
                sent += len(results)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)-7s %(name)s: %(message)s")
    url, name, total, folder = sys.argv[1:]
    asyncio.run(publish(url, name, int(total), Path(folder)))
