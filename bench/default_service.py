"""A service with default settings, for `leveret run`."""

from bench.task import KEY, SERVICE, Order
from leveret import Service

service = Service(SERVICE)


@service.event(KEY)
async def handle(order: Order) -> None:
    pass
