"""Take letters out of a dead-letter queue and put them back, with a record of each."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field

from leveret.broker.message import Delivery, Message
from leveret.envelope import text_header
from leveret.errors import InvalidMessage, LeveretError
from leveret.ops import transfer
from leveret.ops.dead import copies
from leveret.ops.dead.history import Action, Entry, History
from leveret.ops.dead.letter import REPLAYED_BY, Letter, Twins
from leveret.ops.dead.selection import Selection
from leveret.ops.dead.spool import Spool
from leveret.ops.dead.visit import Progress, Visit, check_complete

LAP_SECONDS = 300  # a slow move lets go this often, well within the broker's ack timeout


@dataclass
class Moved:
    """What an operation did. `refusals` counts, by cause, the chosen letters that stay where they were."""

    action: str | None = None  # its id in the history
    count: int = 0
    refusals: Counter[str] = field(default_factory=Counter)
    new_id: str | None = None  # of an edit's corrected copy


class Interrupted(LeveretError):
    """An operation failed part of the way. `moved` says how far it came; running it again finishes it."""

    def __init__(self, cause: LeveretError, moved: Moved) -> None:
        super().__init__(f"stopped after {moved.count}: {cause}. Nothing is lost; run it again to finish")
        self.moved = moved


async def take_out(
    visit: Visit,
    queue: str,
    selection: Selection,
    copy: Callable[[Letter], Message],
    record: Callable[[list[Letter]], Awaitable[None]],
    moved: Moved,
    *,
    limit: int | None = None,
    rate: float | None = None,
    progress: Progress | None = None,
) -> None:
    """Replace the chosen letters among those that are there now. Each is recorded before it is acked."""
    lap_size = math.ceil(rate * LAP_SECONDS) if rate else math.inf
    at_start: int | None = None
    failed_again = 0

    async def lap() -> bool:
        nonlocal at_start, failed_again
        tally, matches, before = transfer.Tally(), selection.matcher(Twins()), moved.count
        most = min(lap_size, math.inf if limit is None else limit - before)
        chosen, failed_before, failed_again = 0, failed_again, 0
        twin_numbers: dict[int, int] = {}

        def choose(delivery: Delivery) -> Message | None:
            nonlocal chosen, failed_again
            # Those that arrived after the start are behind the others, unless they have a priority.
            if text_header(delivery, REPLAYED_BY) == moved.action:
                failed_again += 1
            elif chosen < most and tally.read - failed_again <= total - before and matches(letter := Letter(delivery)):
                made = copy(letter)
                chosen += 1
                if letter.twin > 1:
                    twin_numbers[delivery.tag] = letter.twin
                return made
            return None

        def report(_: transfer.Tally) -> None:
            if progress:
                progress(min(before + tally.read - chosen + tally.moved, total), total)

        async with visit.holding(queue) as (channel, count):
            total = at_start = count if at_start is None else at_start
            try:
                # It reads to the end even when enough are chosen, which keeps the rest in order.
                await transfer.transfer(
                    *(channel, queue, visit.publisher, visit.clock, choose),
                    count=count,
                    rate=rate,
                    before_ack=lambda batch: record([Letter(each, twin_numbers.pop(each.tag, 1)) for each in batch]),
                    progress=report,
                    tally=tally,
                )
            finally:
                moved.count, moved.refusals = before + tally.moved, tally.refusals
            check_complete(queue, tally.read, count)
        overtaken = failed_again > failed_before and tally.read - failed_again < total - before
        return (chosen == lap_size and tally.moved > 0) or (overtaken and chosen < most)

    while await lap():
        pass


class Returned:
    """Which letters are back already, or have been. A letter's label is the action that removed it, if any."""

    def __init__(self) -> None:
        self._refs: set[str] = set()
        self._undone: set[str] = set()
        self._last_removal: dict[str, str] = {}

    def present(self, letter: Letter) -> None:
        self._refs.add(letter.ref)

    def recorded(self, owner: Action, entry: Entry) -> None:
        if owner.kind in ("discard", "edit"):
            self._last_removal[entry.ref] = owner.action
        elif owner.kind in ("restore", "import"):
            self._undone.add(f"{entry.undoes or self._last_removal.get(entry.ref)} {entry.ref}")

    def has(self, letter: Letter, label: str = "") -> bool:
        if not label:
            return letter.ref in self._refs
        # After a kill, a letter can be both kept and still in the queue.
        return f"{label} {letter.ref}" in self._undone or (letter.is_unique and letter.fingerprint in self._refs)


async def put_back(
    visit: Visit,
    queue: str,
    letters: Spool,
    returned: Returned,
    history: History,
    moved: Moved,
    progress: Progress | None,
) -> None:
    """Send letters to the dead-letter queue. A letter's label is the action that this undoes."""
    done = 0
    for batch in _batches(letters.labelled()):
        sent, messages = [], []
        for letter, label in batch:
            if returned.has(letter, label):
                continue
            try:
                messages.append(copies.put_back(letter, queue, visit.room))
                sent.append((letter, {"undoes": label} if label else {}))
            except InvalidMessage as error:
                transfer.count_refusal(moved.refusals, error)
        errors = await transfer.publish_all(visit.publisher, messages, visit.clock)
        confirmed = [each for each, error in zip(sent, errors, strict=True) if error is None]
        moved.count += len(confirmed)
        if confirmed and moved.action:
            await history.add(moved.action, confirmed)
        for failure in filter(None, errors):
            transfer.count_refusal(moved.refusals, failure)
        done += len(batch)
        if progress:
            progress(done, len(letters))


def _batches(letters: Iterable[tuple[Letter, str]]) -> Iterator[list[tuple[Letter, str]]]:
    batch, size = [], 0
    for each in letters:
        batch.append(each)
        size += len(each[0].body) + len(each[0].message.raw)
        if len(batch) == transfer.BATCH * transfer.WINDOW or size >= transfer.MEMORY_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
