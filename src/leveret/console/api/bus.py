"""The state and the shape of the bus."""

from fastapi import APIRouter

from leveret.console.busmap import BusMap, read_map
from leveret.console.overview import Overview
from leveret.console.rendering import Json
from leveret.console.state import TheConsole

router = APIRouter()


@router.get("/overview", response_model=Overview)
async def get_overview(console: TheConsole) -> Json:
    """Each service's depth, workers, rates, and delayed and dead counts, with the doctor's findings."""
    return Json(await console.sampler.overview())


@router.get("/map", response_model=BusMap)
async def get_map(console: TheConsole) -> Json:
    """Exchanges, keys, services and their queues, without Leveret's private plumbing."""
    return Json(await read_map(console.broker))
