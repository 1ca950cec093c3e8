"""The REST API. The pages act through it too."""

from fastapi import APIRouter, Depends
from fastapi.security import HTTPBearer

from leveret.console.api import bus, dead, jobs, live, migration
from leveret.console.problems import Problem

router = APIRouter(
    prefix="/api",
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the OpenAPI document; the guard does the checking
    responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
    generate_unique_id_function=lambda route: route.name,
)
for module, tag in ((bus, "Bus"), (dead, "Dead letters"), (live, "Live"), (migration, "Migration"), (jobs, "Jobs")):
    router.include_router(module.router, tags=[tag])
