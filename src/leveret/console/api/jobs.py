"""The progress of long work."""

from typing import Annotated

from fastapi import APIRouter, Query

from leveret.console.jobs import Job
from leveret.console.rendering import Json
from leveret.console.state import TheConsole
from leveret.errors import NotFound

router = APIRouter()


@router.get("/jobs", response_model=list[Job])
async def list_jobs(console: TheConsole) -> Json:
    """This console's running and recent jobs, the latest first."""
    return Json(console.jobs.all())


@router.get("/jobs/{id}", response_model=Job)
async def get_job(
    console: TheConsole,
    id: str,
    wait: Annotated[float, Query(ge=0, le=60, description="Wait up to this many seconds for it to end.")] = 0,
) -> Json:
    """A job's progress and, once it has ended, its result."""
    if not (job := console.jobs.get(id)):
        raise NotFound(f"there is no job {id!r}. The console forgets jobs when it restarts; each is safe to repeat")
    await console.jobs.wait(job, wait)
    return Json(job)
