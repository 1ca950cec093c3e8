"""What several parts of the API need."""

from typing import Any

from fastapi import Request
from pydantic import BaseModel, ConfigDict

from leveret.console.guard import prefix
from leveret.console.jobs import Job
from leveret.console.rendering import Json

STARTS_A_JOB: dict[str, Any] = {"status_code": 202, "response_model": Job}


class Asked(BaseModel):
    """A misspelt condition is refused: left out, it would widen what is moved."""

    model_config = ConfigDict(extra="forbid", strict=True)


def accepted(request: Request, job: Job) -> Json:
    return Json(job, 202, {"location": f"{prefix(request)}/api/jobs/{job.id}"})
