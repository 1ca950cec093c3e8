"""Calls a handler: through the middleware, in a thread if it is plain, with context variables of its own."""

import contextvars
import inspect
import types
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from leveret.context import Context
from leveret.handlers import Handler
from leveret.sending.composer import handling
from leveret.worker.definition import CallNext, Middleware
from leveret.worker.threads import Threads


class Invoker:
    def __init__(self, middleware: Sequence[Middleware], threads: Threads) -> None:
        self.threads = threads
        self._middleware = middleware
        self._chains: dict[Handler, CallNext] = {}

    @types.coroutine
    def call(self, handler: Handler, payload: Any, context: Context) -> Generator[Any, Any, Any]:
        """Each step runs in a copy of the context variables, as in a new task, without the cost of one."""
        run = contextvars.copy_context().run
        run(handling.set, context)
        coroutine = (self._through_middleware if self._middleware else self._start)(handler, payload, context)
        step: Callable[[Any], Any] = coroutine.send
        value = None
        while True:
            try:
                waited_for = run(step, value)
            except StopIteration as finished:
                if type(finished.value) is not types.CoroutineType:
                    return finished.value
                coroutine = finished.value  # an await was forgotten, and the work is still to be done
                step, value = coroutine.send, None
                continue
            try:
                step, value = coroutine.send, (yield waited_for)
            except BaseException as error:
                step, value = coroutine.throw, error

    def _start(self, handler: Handler, payload: Any, context: Context) -> Any:
        if not handler.is_async:
            return self._in_thread(handler, payload, context)
        return handler.call(payload, context) if handler.takes_context else handler.call(payload)

    async def _in_thread(self, handler: Handler, payload: Any, context: Context) -> Any:
        arguments = (payload, context) if handler.takes_context else (payload,)
        return await self.threads.run(context, handler.call, *arguments)

    async def _to_its_end(self, handler: Handler, payload: Any, context: Context) -> Any:
        result = await self._start(handler, payload, context)
        return await result if inspect.iscoroutine(result) else result

    async def _through_middleware(self, handler: Handler, payload: Any, context: Context) -> Any:
        chain = self._chains.get(handler)
        if chain is None:
            chain = partial(self._to_its_end, handler)
            for middleware in reversed(self._middleware):
                chain = partial(_call_middleware, middleware, chain)
            self._chains[handler] = chain
        return await chain(payload, context)


def _call_middleware(middleware: Middleware, call_next: CallNext, payload: Any, context: Context) -> Any:
    return middleware(payload, context, call_next)
