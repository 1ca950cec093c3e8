"""Event-driven services on RabbitMQ that lose nothing."""

from leveret.client import Client
from leveret.context import Context
from leveret.errors import (
    AccessRefused,
    BrokerError,
    BrokerUnavailable,
    CallTimeout,
    CommandError,
    DeadLetter,
    Drop,
    InvalidMessage,
    LeveretError,
    PartlyPublished,
    PublishError,
    PublishNacked,
    PublishRefused,
    PublishTimeout,
    Requeue,
    Retry,
    TopologyMismatch,
    Unroutable,
    UsageError,
)
from leveret.handlers import Batch
from leveret.keys import keyed
from leveret.logs import BusLogHandler
from leveret.policy import Policy
from leveret.service import Service
from leveret.sync_client import SyncClient
from leveret.topology import Binding, Exchange, ExchangeNames
from leveret.worker import Worker
from leveret.worker.definition import Report

__all__ = [
    "AccessRefused",
    "Batch",
    "Binding",
    "BrokerError",
    "BrokerUnavailable",
    "BusLogHandler",
    "CallTimeout",
    "Client",
    "CommandError",
    "Context",
    "DeadLetter",
    "Drop",
    "Exchange",
    "ExchangeNames",
    "InvalidMessage",
    "LeveretError",
    "PartlyPublished",
    "Policy",
    "PublishError",
    "PublishNacked",
    "PublishRefused",
    "PublishTimeout",
    "Report",
    "Requeue",
    "Retry",
    "Service",
    "SyncClient",
    "TopologyMismatch",
    "Unroutable",
    "UsageError",
    "Worker",
    "keyed",
]
