"""Run a handler in a transaction that also records its message, so that a repeat is skipped."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import update_wrapper
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

from leveret.context import Context
from leveret.errors import UsageError
from leveret.handlers import is_async
from leveret.integrations.sql import tables
from leveret.integrations.sql.attempt import Attempt
from leveret.integrations.sql.outbox import Outbox
from leveret.integrations.sql.receipts import Receipts
from leveret.keys import check_name

KEEP = timedelta(days=30)

_EXAMPLE = "as in def charge(usage: Usage, session: Session)"


class Inbox:
    """Adds its table beside the outbox's, and does no I/O.

    A message is remembered for `keep`, or for ever if that is None. A repeat that comes later runs again.
    """

    def __init__(
        self,
        sessions: sessionmaker[Any] | async_sessionmaker[Any] | Engine | AsyncEngine,
        outbox: Outbox,
        *,
        table: str = tables.INBOX,
        keep: timedelta | None = KEEP,
    ) -> None:
        if isinstance(sessions, Engine):
            sessions = sessionmaker(sessions)
        elif isinstance(sessions, AsyncEngine):
            sessions = async_sessionmaker(sessions, expire_on_commit=False)
        if not isinstance(sessions, sessionmaker | async_sessionmaker):
            raise UsageError(f"an Inbox takes an engine or a sessionmaker, not a {type(sessions).__name__}")
        if not isinstance(outbox, Outbox):
            raise UsageError("an Inbox needs an Outbox for its handlers' outputs: Inbox(engine, Outbox(Base.metadata))")
        if keep is not None and not (isinstance(keep, timedelta) and keep > timedelta(0)):
            raise UsageError(f"keep must be a positive timedelta, or None for ever, not {keep!r}")
        check_name("table", table)
        self.table = tables.inbox_table(outbox.table.metadata, table)
        self._sessions = sessions
        self._outbox = outbox
        self._receipts = Receipts(self.table, keep)

    def once(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Give a handler a `session`, and commit it with the message's receipt and the handler's outputs.

        Put it below `@service.event()`, `@service.command()` or `@service.result()`.
        """
        name = getattr(handler, "__qualname__", repr(handler))
        if is_async(handler) != isinstance(self._sessions, async_sessionmaker):
            cure = "a plain def, or use an async engine" if is_async(handler) else "async, or use a sync engine"
            raise UsageError(f"{name} does not match the inbox's engine: make it {cure}")
        signature, call = _adapt(name, handler)

        def run(payload: Any, *, ctx: Context) -> Any:
            attempt = Attempt(self._receipts, self._outbox, payload, ctx)
            session: Session = self._sessions()
            with attempt, session:
                with session.begin():
                    if attempt.begin(session):
                        attempt.finish(session, call(attempt.payload, session, ctx))
                if attempt.sweep_is_due():
                    attempt.sweep(session)
            return attempt.result

        async def run_async(payload: Any, *, ctx: Context) -> Any:
            attempt = Attempt(self._receipts, self._outbox, payload, ctx)
            session: AsyncSession = self._sessions()
            with attempt:
                async with session:
                    async with session.begin():
                        if await session.run_sync(attempt.begin):
                            await session.run_sync(attempt.finish, await call(attempt.payload, session, ctx))
                    if attempt.sweep_is_due():
                        await session.run_sync(attempt.sweep)
            return attempt.result

        wrapper: Any = update_wrapper(run_async if is_async(handler) else run, handler)
        wrapper.__signature__ = signature
        return wrapper  # type: ignore[no-any-return]


def _adapt(name: str, handler: Callable[..., Any]) -> tuple[inspect.Signature, Callable[[Any, Any, Context], Any]]:
    """The signature that the service should see, and a way to call the handler with (payload, session, context)."""
    signature = inspect.signature(handler)
    parameters = list(signature.parameters.values())

    def find(kind: str, *names: str) -> str | None:
        named = (each for each in parameters[1:] if each.name in names)
        typed = (each for each in parameters[1:] if kind in str(each.annotation) and each.default is each.empty)
        found = next(named, None) or next(typed, None)
        return found.name if found else None

    session, context = find("Session", "session"), find("Context", "ctx", "context")
    if session is None:
        raise UsageError(f"{name} must take the inbox's session after its payload, {_EXAMPLE}")
    # The service refuses those of the others that it cannot fill.
    others = [
        each.replace(kind=each.KEYWORD_ONLY)
        for each in parameters[1:]
        if each.name not in (session, context) and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
    own = inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=Context)

    def call(payload: Any, its_session: Any, ctx: Context) -> Any:
        return handler(payload, **{session: its_session}, **({context: ctx} if context else {}))

    return signature.replace(parameters=[parameters[0], own, *others]), call
