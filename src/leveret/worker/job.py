"""A delivery that has been read, on its way to its handler."""

from typing import Any

from leveret.broker.message import Delivery
from leveret.handlers import Handler
from leveret.policy import Counts


class Job:
    """For a batch, `members` are the messages and the other fields are the first one's."""

    # Rarely set, so class defaults spare every message the cost.
    members: "list[Job] | None" = None
    order_value: Any = None  # set while it holds, or waits for, that value's turn
    failing_since: float | None = None
    resting = False
    used = False  # an attempt has had the payload, and may have changed it

    def __init__(self, delivery: Delivery, key: str, counts: Counts, handler: Handler, payload: Any) -> None:
        self.delivery = delivery
        self.key = key
        self.counts = counts
        self.handler = handler
        self.payload = payload

    @classmethod
    def batch(cls, members: "list[Job]") -> "Job":
        first = members[0]
        job = cls(first.delivery, first.key, first.counts, first.handler, [each.payload for each in members])
        job.members = members
        return job


Work = Delivery | Job


def deliveries_of(work: Work) -> list[Delivery]:
    if isinstance(work, Delivery):
        return [work]
    return [each.delivery for each in work.members or [work]]
