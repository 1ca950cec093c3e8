"""Run real services in a test, on the embedded bus and in virtual time."""

from leveret.testing.harness import Harness
from leveret.testing.records import DeadLettered, NotIdle, Published
from leveret.testing.sync_harness import SyncHarness

__all__ = ["DeadLettered", "Harness", "NotIdle", "Published", "SyncHarness"]
