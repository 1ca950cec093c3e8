"""Borrows an event loop: says when it has nothing left to run, and makes handlers' timers virtual.

It shadows six public methods on the one loop object, so it suits asyncio's loops and uvloop alike.
"""

import asyncio
import contextvars
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from leveret.testing.attempts import Attempt, HandlerTimer, current_attempt

_SHADOWED = ("call_soon", "call_soon_threadsafe", "call_later", "call_at", "time", "create_task")


class BorrowedLoop:
    _borrowed: ClassVar[dict[asyncio.AbstractEventLoop, "BorrowedLoop"]] = {}

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._listeners: list[Callable[[], None]] = []
        self._real = {name: getattr(loop, name) for name in _SHADOWED}
        self._shadowed_before = {name: value for name, value in vars(loop).items() if name in _SHADOWED}
        self._context = contextvars.Context()
        self._is_busy = False
        self._is_watching = False
        vars(loop).update({name: getattr(self, name) for name in _SHADOWED})

    @classmethod
    @contextmanager
    def notifying(cls, on_quiet: Callable[[], None]) -> Iterator[None]:
        """Call `on_quiet` each time that the running loop runs out of callbacks."""
        loop = asyncio.get_running_loop()
        borrowed = cls._borrowed[loop] = cls._borrowed.get(loop) or cls(loop)
        borrowed._listeners.append(on_quiet)
        try:
            yield
        finally:
            borrowed._listeners.remove(on_quiet)
            if not borrowed._listeners:
                del cls._borrowed[loop]
                for name in _SHADOWED:
                    delattr(loop, name)
                vars(loop).update(borrowed._shadowed_before)

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:
        handle = self._real["call_soon"](callback, *args, context=context)
        self._watch()
        return handle

    def call_soon_threadsafe(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:
        if asyncio._get_running_loop() is self._loop:
            return self.call_soon(callback, *args, context=context)
        self._is_busy = True
        handle = self._real["call_soon_threadsafe"](callback, *args, context=context)
        self._real["call_soon_threadsafe"](self._watch)
        return handle

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:
        if attempt := current_attempt():
            sleeper = asyncio.current_task() if sys._getframe(1).f_code is asyncio.sleep.__code__ else None
            return self._virtual_timer(attempt, delay, partial(callback, *args), context, sleeper)
        return self._real["call_later"](delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:
        if attempt := current_attempt():
            return self._virtual_timer(attempt, when - attempt.clock.now(), partial(callback, *args), context, None)
        return self._real["call_at"](when, callback, *args, context=context)

    def time(self) -> Any:
        attempt = current_attempt()
        return attempt.clock.now() if attempt else self._real["time"]()

    def create_task(self, coroutine: Any, **options: Any) -> Any:
        task = self._real["create_task"](coroutine, **options)
        if attempt := current_attempt():
            attempt.adopt(task)
        self._watch()
        return task

    def _virtual_timer(
        self,
        attempt: Attempt,
        delay: float,
        callback: Callable[[], object],
        context: contextvars.Context | None,
        sleeper: asyncio.Task[Any] | None,
    ) -> HandlerTimer:
        self._watch()
        return HandlerTimer(attempt, delay, callback if context is None else partial(context.run, callback), sleeper)

    def _watch(self) -> None:
        self._is_busy = True
        if not self._is_watching:
            self._look_after_the_rest()

    def _look_after_the_rest(self) -> None:
        self._is_busy, self._is_watching = False, True
        self._real["call_soon"](self._look, context=self._context)

    def _look(self) -> None:
        # Callbacks run in order: if none was added behind this one, none is left.
        if self._is_busy:
            self._look_after_the_rest()
            return
        self._is_watching = False
        for listener in self._listeners:
            listener()
