"""An event loop on a thread of its own, for callers that have none."""

import asyncio
import concurrent.futures
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    """Starts on first use, and again in a forked child, which inherits no threads."""

    def __init__(self, name: str) -> None:
        self._name = name
        # By process id. A parent's loop is never dropped: closing its sockets here would harm the parent.
        self._loops: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}
        self._locks: dict[int, threading.Lock] = {}

    @property
    def is_running(self) -> bool:
        return os.getpid() in self._loops

    @property
    def is_current_thread(self) -> bool:
        running = self._loops.get(os.getpid())
        return running is not None and running[1] is threading.current_thread()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if process not in self._loops:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(
                    target=contextvars.Context().run, args=(_run, loop), name=self._name, daemon=True
                )
                self._loops[process] = loop, thread
                thread.start()
            return asyncio.run_coroutine_threadsafe(coroutine, self._loops[process][0])

    def stop(self, last: Callable[[], Coroutine[Any, Any, object]] = lambda: asyncio.sleep(0)) -> None:
        """Run `last`, cancel whatever is left, and end the thread. New work waits meanwhile, and starts another."""
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if running := self._loops.get(process):
                loop, thread = running
                try:
                    asyncio.run_coroutine_threadsafe(last(), loop).result()
                finally:
                    loop.call_soon_threadsafe(loop.stop)
                    thread.join()
                    del self._loops[process]


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
