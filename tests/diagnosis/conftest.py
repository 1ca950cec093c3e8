import pytest

from leveret import Service
from leveret.topology import Exchange


@pytest.fixture
def billing():
    def make(*keys, **options):
        service = Service("billing", exchanges=[Exchange("shop")], **options)
        for key in keys or ("order.paid",):
            service.event(key, exchange="shop")(_ignore)
        return service

    return make


async def _ignore(body: bytes):
    pass
