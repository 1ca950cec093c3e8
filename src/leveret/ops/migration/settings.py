"""What becomes of a queue's arguments and policy keys, and whether the new queue could discard more. No I/O."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from leveret.ops.inventory import delivery_limit, limit_of, setting_of
from leveret.ops.migration.model import Fate, Setting
from leveret.topology import NO_DELIVERY_LIMIT, quorum_arguments

Values = Mapping[str, Any]

_MIRRORING = "a quorum queue replicates by itself"
_UNSUPPORTED = {
    "max-priority": "a quorum queue ignores priorities on RabbitMQ 3, has two levels on 4.0 and is strict on 4.3",
    "queue-mode": "a quorum queue always keeps messages on disk",
    "queue-version": "it applies to classic queues only",
    "queue-master-locator": "a quorum queue has queue-leader-locator instead",
    "message-deduplication": "the plugin works on classic queues only",
}
_CHANGED = {
    "message-ttl": "a moved message's time starts again",
    "max-length": "a quorum queue may overshoot it; the drain stops rather than push messages out",
    "max-length-bytes": "a quorum queue may overshoot it; moved and new messages count towards it together",
}
_DISCARDING = ("message-ttl", "max-length", "max-length-bytes", "expires")


def translated(old: Values) -> dict[str, Any]:
    """The arguments of a quorum queue that behaves most like the old one."""
    left_out = {"x-queue-type", "x-expires", *(f"x-{key}" for key in _UNSUPPORTED)}
    kept = {name: value for name, value in old.items() if name not in left_out and not name.startswith("x-ha-")}
    if kept.get("x-overflow") == "reject-publish-dlx":
        kept["x-overflow"] = "reject-publish"
    if old.get("x-queue-type") != "quorum":
        kept.pop("x-delivery-limit", None)  # a classic queue ignored it
    return quorum_arguments(NO_DELIVERY_LIMIT) | kept


def compare(old: Values, old_policy: Values, new: Values, new_policy: Values) -> list[Setting]:
    found = [_fate(name, value, "argument", new) for name, value in old.items() if name != "x-queue-type"]
    found += [_fate(name, value, "policy", new_policy) for name, value in old_policy.items()]
    for name, value in new.items():
        if name not in old and name != "x-queue-type":
            endless = (name, value) == ("x-delivery-limit", NO_DELIVERY_LIMIT)
            note = "without it RabbitMQ 4 discards a message after 20 deliveries" if endless else ""
            found.append(Setting(name, value, "argument", "added", note))
    return found + [
        Setting(key, value, "policy", "added") for key, value in new_policy.items() if key not in old_policy
    ]


def new_losses(
    name: str, old: Values, old_policy: Values, new: Values, new_policy: Values, *, has_default_limit: bool
) -> Iterator[str]:
    """Each way in which the queue `name` could discard a message that the old one would have kept."""
    yield from stricter_limits(name, old, old_policy, new, new_policy)
    if setting_of("dead-letter-exchange", new, new_policy) is not None:
        return
    limit = delivery_limit(new, new_policy, has_default=has_default_limit)
    if limit < NO_DELIVERY_LIMIT:
        yield (
            f"{name!r} would discard a message after {limit} deliveries, as it has no dead-letter exchange: "
            f"give it one, or a delivery limit of {NO_DELIVERY_LIMIT} that no policy lowers"
        )
    if setting_of("dead-letter-exchange", old, old_policy) is not None:
        yield (
            f"the old queue has a dead-letter exchange and {name!r} would not, so what its consumers reject "
            "would be lost: make the policy match the new queue too, or declare that queue with one first"
        )


def stricter_limits(name: str, old: Values, old_policy: Values, new: Values, new_policy: Values) -> Iterator[str]:
    refused = str(setting_of("overflow", old, old_policy)).startswith("reject-publish")
    refuses = setting_of("overflow", new, new_policy) == "reject-publish"
    keeps_expired = refuses and setting_of("dead-letter-strategy", new, new_policy) == "at-least-once"
    for key in _DISCARDING:
        before, after = limit_of(key, old, old_policy), limit_of(key, new, new_policy)
        if key.startswith("max-length"):
            before, after = math.inf if refused else before, math.inf if refuses else after
        if after < before and not (key == "message-ttl" and keeps_expired):
            cure = "change the policy that matches it" if key in new_policy else "declare it without that argument"
            yield f"{name!r} would have {key} = {after}, and discard messages that the old queue keeps: {cure}"


def _fate(name: str, value: Any, source: Literal["argument", "policy"], new: Values) -> Setting:
    key = name.removeprefix("x-")
    fate: Fate
    if key.startswith("ha-") or key in _UNSUPPORTED:
        fate, note = "unsupported", _UNSUPPORTED.get(key, _MIRRORING)
    elif value == "reject-publish-dlx":
        instead = "reject-publish" if source == "argument" else "drop-head"
        fate, note = "unsupported", f"it becomes {instead}"
    elif name == "x-expires" and name not in new:
        fate, note = "unsupported", "left out, or the new queue could vanish before its consumers come"
    elif name not in new:
        fate, note = "changed", "the new queue does not have it"
    elif new[name] != value:
        fate, note = "changed", f"it becomes {new[name]!r}"
    else:
        fate, note = "changed" if key in _CHANGED else "kept", _CHANGED.get(key, "")
    return Setting(name, value, source, fate, note)
