"""The real worker and publisher, against every order of events that hypothesis can think of."""

import asyncio
import json
import logging
import sys
from collections import defaultdict
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from leveret import CommandError, Context, DeadLetter, Drop, Policy, Requeue, Retry, Service, Worker
from leveret.broker import properties
from leveret.broker.message import Message
from leveret.errors import AckTimeout, BrokerError, NotFound
from tests.scripted_broker import SERIAL, ScriptedBroker, Stored

TIMEOUT = 20
RESULT_KEY = "caller"

# Which of the things on offer is meant, and how far the worker gets before the next event. None is all the way.
choices = st.integers(0, 5)
turns = st.sampled_from([None, None, None, 0, 1, 2])
# Whether each output requires a subscriber.
outputs = st.lists(st.booleans(), max_size=3)


@dataclass
class Account:
    """What the broker and the handler know of one delivery."""

    settlements: list = field(default_factory=list)
    dropped: bool = False
    owed: set | None = None  # unconfirmed outputs, once the handler has returned
    answered: bool = False
    copied: bool = False
    copy_refused: bool = False


class Witness(logging.Handler):
    """Keeps the accounts. Violations are collected, since the worker would catch an exception."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.accounts = defaultdict(Account)
        self.violations = []
        self.ended = set()  # the ids that were handled, dropped or dead-lettered
        self.known_closed = set()  # the channels that the worker has had time to see closing

    def check(self, holds, what):
        if not holds:
            self.violations.append(what)

    def emit(self, record):
        self.check("could not be settled" not in record.getMessage(), f"settling raised {record.exc_info}")

    def account_of(self, message):
        return self.accounts[message.header(SERIAL) or json.loads(message.body)["serial"]]

    def published(self, message):
        if message.key == "output":
            self.check(self.account_of(message).owed is not None, "a failed attempt sent its output")
        elif message.key == RESULT_KEY and message.header(b"status") == "success":
            self.check(not self.account_of(message).owed, "a result went before the outputs were confirmed")

    def confirmed(self, message, routed):
        if message.key == "output":
            if routed or not json.loads(message.body)["required"]:
                (self.account_of(message).owed or set()).discard(message.id)
        elif message.key == RESULT_KEY:
            if message.header(b"status") == "success":
                self.account_of(message).answered = True
        elif routed:
            self.account_of(message).copied = True
            if message.exchange == "dead-letters":
                self.ended.add(message.id)

    def settled(self, channel, delivery, how):
        account = self.account_of(delivery)
        self.check(channel is delivery.channel, f"{how} of {delivery} on another channel")
        if (how == "ack" and account.settlements == ["reject"]) or (how == "release" and not channel.is_open):
            return  # the interface makes these do nothing, and the worker relies on that
        self.check(channel not in self.known_closed, f"{how} of {delivery} on a stale channel")
        self.check(not account.settlements, f"{how} of {delivery} after {account.settlements}")
        account.settlements.append(how)
        handled = account.owed == set() and (account.answered or not delivery.text(properties.REPLY_TO))
        if how == "ack":
            self.check(handled or account.dropped or account.copied, f"{delivery} was acked early: {account}")
        elif how == "reject":
            self.check(account.copy_refused, f"{delivery} was rejected although a copy was possible")
        if channel.is_open and (how == "reject" or (how == "ack" and (handled or account.dropped))):
            self.ended.add(delivery.id)


class Settlement(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.witness = Witness()
        self.broker = ScriptedBroker(self.witness)
        self.running = []  # a future for each handler, which waits to be told its outcome
        self.sent = set()
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.witness.violations.append(context))
        logging.getLogger("leveret").addHandler(self.witness)
        self.start_worker()

    def start_worker(self):
        policy = Policy(timeout=TIMEOUT, retry_delays=(0.1,), requeue_delays=(1, 1))
        service = Service("model", concurrency=3, prefetch=5, policy=policy)
        service.event("event")(self.handle)
        service.command("command")(self.handle)

        async def start():
            return Worker(service.definition, self.broker, None)

        self.worker = self.loop.run_until_complete(start())
        self.run()

    def stop_worker(self):
        stopping = self.loop.create_task(self.worker.stop(grace=0))
        for _ in range(5):
            self.pass_time(1)
        stopping.result()

    async def handle(self, payload: dict, ctx: Context):
        serial = ctx.headers[SERIAL.decode()]
        held = {each.header(SERIAL) for channel in self.broker.channels() for each in channel.unsettled}
        self.witness.check(serial in held, "a handler began on a message that the broker had taken back")
        told = self.loop.create_future()
        self.running.append(told)
        try:
            error, required = await told
        finally:
            self.running.remove(told)
        ids = {
            ctx.publish({"serial": serial, "required": each}, "output", require_subscriber=each) for each in required
        }
        account = self.witness.accounts[serial]
        account.dropped = error is Drop
        account.answered = error is CommandError and ctx.key != "event"  # an error result has no serial to follow
        if error is None or account.answered:
            account.owed = set() if error else ids
        if error:
            raise error("as scripted")
        return {"serial": serial}

    def run(self, turns=None):
        for _ in range(10_000 if turns is None else turns):
            if not self.loop._ready:
                connections = self.broker.connections.values()
                self.witness.known_closed |= {each for one in connections for each in one.channels if not each.is_open}
                return
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()
        assert turns is not None, "the worker spins"

    def act_on(self, offered, which, action, turns):
        """Not a precondition: the worker's jitter would then change what hypothesis may draw."""
        if offered:
            asyncio._set_running_loop(self.loop)  # as if between two turns, where a socket's data would come
            try:
                action(*offered[which % len(offered)])
            finally:
                asyncio._set_running_loop(None)
        self.run(turns)

    def deliverable(self):
        return [(channel, queue) for channel in self.broker.channels() for queue in channel.deliverable()]

    def unfinished(self):
        return [(told,) for told in self.running if not told.done()]

    def unconfirmed(self):
        return [(channel, number) for channel in self.broker.channels() for number in channel.unconfirmed]

    def store(self, copy):
        """Route a copy as the service's exchanges would, without the delay."""
        if copy.header(SERIAL) and copy.exchange != "dead-letters":
            stored = Stored(Message("model.back", copy.key, copy.raw, copy.body))
            self.broker.queues[f"model.{copy.key.rpartition('.')[2]}"].append(stored)

    def answer(self, which, multiple, turns, accepted=True, routed=True):
        def send(channel, last):
            for number in [each for each in channel.unconfirmed if each == last or (multiple and each < last)]:
                message, mandatory = channel.unconfirmed.pop(number)
                arrived = routed or number != last
                if mandatory and not arrived:
                    channel.on_return(message)
                if accepted:
                    self.witness.confirmed(message, arrived)
                if accepted and arrived:
                    self.store(message)
            channel.listener.confirmed(last, multiple, accepted)

        self.act_on(self.unconfirmed(), which, send, turns)

    @initialize(kinds=st.lists(st.sampled_from(["event", "event", "command", "garbage"]), min_size=3, max_size=12))
    def fill_queues(self, kinds):
        for number, kind in enumerate(kinds):
            fields = [None] * 14
            fields[properties.MESSAGE_ID] = b"%d" % number
            fields[properties.REPLY_TO] = RESULT_KEY.encode() if kind == "command" else None
            lane, key = ("commands", "model.command") if kind == "command" else ("events", "event")
            message = Message(lane, key, properties.join(fields), b"{" if kind == "garbage" else b"{}")
            self.broker.queues[f"model.{lane}"].append(Stored(message))
            self.sent.add(message.id)
        self.deliver(0, 5, None)

    @rule(which=choices, most=st.integers(1, 5), turns=turns)
    def deliver(self, which, most, turns):
        self.act_on(self.deliverable(), which, lambda channel, queue: channel.deliver(queue, most), turns)

    @rule(which=choices, required=outputs, turns=turns)
    def succeed(self, which, required, turns):
        self.fail(which, None, required, turns)

    @rule(
        which=choices,
        error=st.sampled_from([Requeue, DeadLetter, Retry, Drop, KeyError, CommandError]),
        required=outputs,
        turns=turns,
    )
    def fail(self, which, error, required, turns):
        self.act_on(self.unfinished(), which, lambda told: told.set_result((error, required)), turns)

    @rule(which=choices, multiple=st.booleans(), turns=turns)
    def confirm(self, which, multiple, turns):
        self.answer(which, multiple, turns)

    @rule(which=choices, multiple=st.booleans(), turns=turns)
    def nack(self, which, multiple, turns):
        self.answer(which, multiple, turns, accepted=False)

    @rule(which=choices, multiple=st.booleans(), turns=turns)
    def give_back(self, which, multiple, turns):
        self.answer(which, multiple, turns, routed=False)

    @rule(which=choices, error=st.sampled_from([BrokerError, NotFound]), turns=turns)
    def refuse(self, which, error, turns):
        def close(channel, number):
            message, _ = channel.unconfirmed[number]
            if message.exchange == "dead-letters":
                self.witness.account_of(message).copy_refused = True
            channel.end(error("as scripted"))

        self.act_on(self.unconfirmed(), which, close, turns)

    @rule(side=st.sampled_from(["publishing", "consuming", "consumer"]), wait=st.booleans(), turns=turns)
    def disconnect(self, side, wait, turns):
        if side == "consumer":
            consuming = [(channel,) for channel in self.broker.channels() if channel.consumers]
            self.act_on(consuming, 0, lambda channel: channel.end(AckTimeout("as scripted")), turns)
        else:
            self.act_on([()], 0, self.broker.connections[f"model ({side})"].cut, turns)
        if wait:
            self.pass_time(5)

    @rule(seconds=st.sampled_from([0.2, 1, 5, TIMEOUT]))
    def pass_time(self, seconds):
        self.run()
        self.broker.clock.advance(seconds, self.run)

    @rule()
    def restart(self):
        self.stop_worker()
        self.start_worker()

    @invariant()
    def nothing_was_violated(self):
        assert self.witness.violations == []
        assert not self.worker.failed.done()

    def everything_settles_once_the_faults_end(self):
        self.run()
        for _ in range(1000):
            if self.unconfirmed():
                self.confirm(0, False, None)
            elif self.unfinished():
                self.succeed(0, [False], None)
            elif self.deliverable():
                self.deliver(0, 5, None)
            elif any(self.broker.queues.values()) or any(each.unsettled for each in self.broker.channels()):
                self.pass_time(2)
            else:
                break
        else:
            raise AssertionError(f"never settled: {[list(each.unsettled) for each in self.broker.channels()]}")
        self.nothing_was_violated()
        assert self.witness.ended == self.sent

    def teardown(self):
        try:
            if sys.exception() is None:  # hypothesis also tears down a run that has failed or was cut short
                self.everything_settles_once_the_faults_end()
        finally:
            self.stop_worker()
            logging.getLogger("leveret").removeHandler(self.witness)
            self.loop.close()


TestSettlement = Settlement.TestCase
TestSettlement.settings = settings(max_examples=200, stateful_step_count=50)
