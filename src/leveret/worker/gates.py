"""What may keep a message from running although a slot is free: its order, its batch, its rate."""

from leveret.broker.message import Delivery
from leveret.clock import Clock, Signal
from leveret.worker.batches import Batches
from leveret.worker.definition import Definition
from leveret.worker.isolation import is_suspect
from leveret.worker.job import Job, Work, deliveries_of
from leveret.worker.ordering import Ordering
from leveret.worker.rate_limit import RateLimit
from leveret.worker.scheduler import Scheduler, Slot
from leveret.worker.settler import Settler


class Gates:
    def __init__(
        self, definition: Definition, scheduler: Scheduler, settler: Settler, clock: Clock, changed: Signal
    ) -> None:
        order_by = definition.order_by
        self.ordering = Ordering(order_by, scheduler, settler, clock) if order_by else None
        self.ordered_queues = definition.ordered_queues()
        self.ordered_suspect: Job | None = None  # waits for the intake to run it alone
        self.batches = Batches(scheduler, clock)
        self.rate_limits = {
            handler: RateLimit(handler.rate_limit, scheduler, clock)
            for _, handler in definition.all_handlers()
            if handler.rate_limit
        }
        self._scheduler = scheduler
        self._changed = changed
        self._trial: Job | None = None

    def admit(self, job: Job, slot: Slot, is_new: bool) -> Job | None:
        """What to run now. Whatever is kept here comes back through the scheduler."""
        handler, delivery = job.handler, job.delivery
        if self.ordering and handler.kind == "event":
            if is_new and not self.ordering.admit(job):
                return None
            # It cannot leave for the suspects queue: that would cost it its place.
            if job is self._trial:
                self._trial = None
            elif delivery.redelivered and delivery.queue in self.ordered_queues and is_suspect(delivery):
                self.ordered_suspect = job
                self._scheduler.hold("suspects")
                self._changed.fire()
                return None
        if handler.batch and job.members is None:
            full = Job.batch([job]) if slot.out_of_turn else self.batches.add(job)
            if full is None:
                return None
            job = full
        if handler.rate_limit and not slot.out_of_turn and not self.rate_limits[handler].admit(job):
            return None
        return job

    def begin_trial(self) -> Job | None:
        self._trial, self.ordered_suspect = self.ordered_suspect, None
        return self._trial

    def end_trial(self) -> None:
        """Pass on the turn of a suspect that never ran."""
        job, self._trial = self._trial, None
        if job and self.ordering and job.order_value is not None:
            self.ordering.finished(job)

    def take_unstarted(self, *, channel_lost: bool) -> list[Delivery]:
        """Empty the scheduler and the gates, in the order of delivery. Ordered events stay while their channel does."""
        taken: list[Work] = [*self.batches.take_all(), *self._scheduler.take_waiting()]
        for limit in self.rate_limits.values():
            taken += limit.take_all()
        if self.ordering and channel_lost:
            self.ordering.forget([each for each in (*taken, self.ordered_suspect) if isinstance(each, Job)])
            self.ordered_suspect = None
        elif self.ordering:
            self._scheduler.submit(filter(self._stays, taken))
        deliveries = [each for work in taken if not self._stays(work) for each in deliveries_of(work)]
        return sorted(deliveries, key=lambda each: each.tag)

    def _stays(self, work: Work) -> bool:
        has_turn = isinstance(work, Job) and work.order_value is not None
        return has_turn or deliveries_of(work)[0].queue in self.ordered_queues
