"""The `leveret_harness` fixture.

pytest loads this in every project that has Leveret installed. So it stands outside the package, and imports that
only when a test asks for the fixture.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

_MADE = pytest.StashKey[list[Any]]()


@pytest.fixture
def leveret_harness(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[..., Any]]:
    """Makes a `leveret.testing.Harness` in an async test, or a `SyncHarness` in a plain one.

    `LEVERET_URL` points at its bus for the whole test, so that the application's own clients meet it there.
    """
    import asyncio

    from leveret.testing import Harness, SyncHarness
    from leveret.testing.broker import VirtualBroker

    broker = VirtualBroker()
    made = request.node.stash[_MADE] = []

    def make(*services: Any, **options: Any) -> Any:
        kind = Harness if asyncio._get_running_loop() else SyncHarness
        made.append(kind(*services, **options, _broker=broker))
        return made[-1]

    monkeypatch.setenv("LEVERET_URL", broker.address)
    with broker.reachable():
        yield make
    del request.node.stash[_MADE]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and (outcomes := [each for made in item.stash.get(_MADE, []) for each in made.outcomes]):
        from leveret.testing.records import listed

        report.sections.append(("Leveret outcomes", listed(outcomes)))
