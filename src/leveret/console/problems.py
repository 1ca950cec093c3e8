"""What went wrong, as a page for people and as JSON for scripts."""

from dataclasses import dataclass
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from leveret.console.guard import route_path
from leveret.console.rendering import Json, render
from leveret.errors import AccessRefused, BrokerError, LeveretError, NotFound, Unroutable, UsageError
from leveret.ops.dead import NoSuchLetter, QueueBusy, UnsafeQueue
from leveret.ops.management import ManagementRefused, ManagementUnavailable

# The first match holds.
_KINDS: dict[type[Exception], tuple[int, str]] = {
    UsageError: (400, "That cannot work"),
    NotFound: (404, "Not found"),
    NoSuchLetter: (404, "Not found"),
    QueueBusy: (409, "The queue is busy"),
    UnsafeQueue: (409, "The queue was left alone"),
    Unroutable: (409, "No service subscribes"),
    ManagementRefused: (503, "The management API refuses the console"),
    ManagementUnavailable: (503, "The management API is away"),
    AccessRefused: (503, "The broker refuses the console"),
    BrokerError: (503, "The broker is away"),
    LeveretError: (409, "That did not work"),
}


@dataclass(frozen=True)
class Problem:
    status: int
    title: str
    detail: str

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        if isinstance(error, HTTPException):
            return cls(error.status_code, HTTPStatus(error.status_code).phrase.capitalize(), error.detail)
        if isinstance(error, RequestValidationError):
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
            return cls(*_KINDS[UsageError], "; ".join(faults))
        return cls(*next(told for kind, told in _KINDS.items() if isinstance(error, kind)), str(error))


def answer(request: Request, error: Exception) -> Response:
    problem = Problem.of(error)
    response: Response
    if route_path(request).startswith("/api/") or problem.status == HTTPStatus.MISDIRECTED_REQUEST:
        response = Json(problem)
    elif problem.status == HTTPStatus.UNAUTHORIZED:
        response = render(request, "sign_in", query=request.query_params)
    else:
        response = render(request, "problem", problem=problem)
    response.status_code = problem.status
    response.headers.update(getattr(error, "headers", None) or {})
    return response
