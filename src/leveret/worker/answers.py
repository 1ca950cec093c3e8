"""The result of a command, as a message on its way to whoever asked."""

from typing import Any

from leveret import envelope
from leveret.broker import properties
from leveret.broker.message import Delivery, Message
from leveret.clock import Clock
from leveret.context import Context
from leveret.errors import CommandError, PublishNacked
from leveret.sending.composer import MessageOptions
from leveret.sending.publisher import Done, Publication

PATIENCE = 1  # seconds past its call's deadline that a result is still tried

_STATUS = {status: {envelope.STATUS: properties.encode_value(status)} for status in ("success", "error")}


def answer_to(context: Context, value: Any) -> Message | None:
    """None if nobody asked for one. Raises `InvalidMessage`."""
    command, composer = context._delivery, context._scope.sender.composer
    reply_to = command.text(properties.REPLY_TO)
    if reply_to is None:
        return None
    status = "success"
    if isinstance(value, CommandError):
        status, value = "error", {"type": value.type, "message": value.message}
    content_type = envelope.result_format(command)
    return composer.compose(
        composer.names.commands,
        reply_to,
        value,
        {} if content_type == composer.content_type else MessageOptions(content_type=content_type),
        cause=context,
        id_seed=context._id_seed(-1),
        own=_STATUS[status],
        correlation_id=context.correlation_id,
    )[1]


def answering(command: Delivery, answer: Message, clock: Clock, done: Done) -> Publication:
    deadline = envelope.number_header(command, envelope.DEADLINE) / 1000
    if not deadline:
        return Publication(answer, None, done)
    give_up_at = clock.now() + max(deadline - clock.wall(), 0) + PATIENCE

    def done_or_pointless(error: BaseException | None) -> None:
        # The caller's queue has gone down with its node, or the caller has given up.
        done(None if error and (isinstance(error, PublishNacked) or clock.now() >= give_up_at) else error)

    return Publication(answer, None, done_or_pointless, give_up_at)
