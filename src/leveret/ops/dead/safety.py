"""Whether looking at a queue could harm it. AMQP has no peek: a look is a delivery, and is counted."""

import re
from collections.abc import Mapping
from typing import Any

from leveret.errors import LeveretError
from leveret.ops.inventory import DEFAULT_DELIVERY_LIMIT, Inventory, QueueInfo, delivery_limit
from leveret.topology import NO_DELIVERY_LIMIT

SAFE_LIMIT = 1_000_000  # a look every minute for two years


class UnsafeQueue(LeveretError):
    """Going on could destroy messages, or that cannot be ruled out. Nothing was touched."""


async def check_looking(inventory: Inventory, name: str) -> QueueInfo:
    """Raises `UnsafeQueue`, or `ManagementUnavailable`."""
    queue = await inventory.queue(name)
    if queue is None:
        raise UnsafeQueue(f"the management API does not list the queue {name!r}: is it that of the same broker?")
    policy = (await inventory.policies()).effective(name, queue.type)
    if hazard := _hazard(queue, policy, await inventory.version()):
        raise UnsafeQueue(f"the queue {name!r} was not read, because {hazard}")
    return queue


async def check_keeping(inventory: Inventory, stream: str, days: int) -> None:
    """Raises `UnsafeQueue` if a policy would remove a stream's messages early."""
    policy = (await inventory.policies()).effective(stream, "stream")
    age = re.fullmatch(r"(\d+)([YMDhms])", str(policy.get("max-age")))
    per_day = {"Y": 1 / 365, "M": 1 / 30, "D": 1, "h": 24, "m": 1440, "s": 86400}
    too_young = age and round(int(age[1]) / per_day[age[2]], 6) < days
    if key := "max-age" if too_young else "max-length-bytes" if "max-length-bytes" in policy else None:
        raise UnsafeQueue(
            f"a policy sets {key} = {policy[key]} on the stream {stream!r}, so originals might not be kept "
            f"for {days} days: exempt that stream. Nothing was changed"
        )


def _hazard(queue: QueueInfo, policy: Mapping[str, Any], version: tuple[int, ...]) -> str | None:
    if queue.type == "stream":
        return "it is a stream, from which nothing can be removed"
    if queue.auto_delete:
        return "it is auto-delete, and the broker would delete it after the look"
    if queue.type != "quorum":
        return None
    argument, by_policy = queue.arguments.get("x-delivery-limit"), policy.get("delivery-limit")
    harm = "and each look counts as a delivery, so looking could destroy messages"
    has_default = version >= (4,)
    if argument is not None and delivery_limit(queue.arguments, {}, has_default=has_default) < SAFE_LIMIT:
        return (
            f"it was declared with x-delivery-limit = {argument}, {harm}. No policy can raise that: "
            f"shovel its messages to a queue whose limit is {NO_DELIVERY_LIMIT}"
        )
    if by_policy is not None and delivery_limit({}, policy, has_default=has_default) < SAFE_LIMIT:
        return f"a policy sets delivery-limit = {by_policy} on it, {harm}. Exempt this queue from that policy"
    if argument is None and by_policy is None and has_default:
        return (
            f"it has RabbitMQ's default delivery limit of {DEFAULT_DELIVERY_LIMIT}, {harm}. "
            f"Give it a policy with delivery-limit = {NO_DELIVERY_LIMIT}"
        )
    retry = queue.arguments.get("x-delayed-retry-type", policy.get("delayed-retry-type", "disabled"))
    if retry != "disabled" and version >= (4, 3):
        return "it has delayed retry, which would hide messages from the next look. Turn that off for this queue"
    return None
