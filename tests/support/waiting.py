"""Wait for a condition instead of sleeping."""

import asyncio
import inspect
import sys
import time
import traceback

POLL_INTERVAL = 0.02


async def until(condition, timeout=20):
    """Return the first truthy result of `condition()`, which may be async."""
    __tracebackhide__ = True
    place = _caller()
    value = None
    try:
        async with asyncio.timeout(timeout) as limit:
            while True:
                result = condition()
                value = await result if inspect.isawaitable(result) else result
                if value:
                    return value
                await asyncio.sleep(POLL_INTERVAL)
    except TimeoutError:
        if not limit.expired():
            raise
    raise _gave_up(place, timeout, value)


def wait_until(condition, timeout=20):
    """Block until `condition()` is truthy, and return that result."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise _gave_up(_caller(), timeout, value)
        time.sleep(POLL_INTERVAL)
    if inspect.isawaitable(value):
        raise TypeError("an async condition needs `await until(...)`")
    return value


def _caller():
    return traceback.extract_stack(sys._getframe(2), limit=1)[0]


def _gave_up(place, timeout, value):
    return AssertionError(f"still {value!r} after {timeout} s at {place.filename}:{place.lineno}: {place.line}")
