"""Recognise connection and timeout errors, without importing the libraries that raise them."""

import errno

# A library's top-level package, and the names of its base classes for such errors.
_CLASSES = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "asyncpg": {
        "AdminShutdownError",
        "CannotConnectNowError",
        "CrashShutdownError",
        "LockNotAvailableError",
        "PostgresConnectionError",
        "QueryCanceledError",
        "TooManyConnectionsError",
        "TransactionRollbackError",
    },
    "django": {"InterfaceError", "OperationalError"},
    "httpx": {"NetworkError", "ProxyError", "RemoteProtocolError", "TimeoutException"},
    "psycopg": {"OperationalError"},
    "psycopg2": {"OperationalError"},
    "redis": {"ClusterDownError", "ConnectionError", "TimeoutError"},
    "requests": {"ChunkedEncodingError", "ConnectionError", "Timeout"},
    "socket": {"gaierror"},
    "sqlalchemy": {"DisconnectionError", "OperationalError", "TimeoutError"},
}
_NO_ROUTE = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if type(error) is OSError:
        # asyncio folds the refusals of a name's several addresses into one error with no errno.
        return error.errno in _NO_ROUTE or str(error).startswith("Multiple exceptions:")
    driver_error = error if error.__cause__ is None else error.__cause__
    if _package(type(driver_error)) == "sqlite3":
        # SQLite calls a missing table an operational error too.
        return "is locked" in str(driver_error)
    for base in type(error).__mro__:
        package = _package(base)
        if base.__name__ in _CLASSES.get(package, ()):
            return True
        if package in ("asyncpg", "psycopg", "psycopg2") and base.__name__ == "InterfaceError":
            # The class also covers wrong arguments, which no retry will mend.
            return "connection" in str(error) and "closed" in str(error)
    return _package(type(error)) == "sqlalchemy" and bool(getattr(error, "connection_invalidated", False))


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
