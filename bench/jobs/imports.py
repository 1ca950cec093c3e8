"""The time to import what a service needs, in a new interpreter whose byte code is already compiled."""

from functools import partial

from bench.peers import python_for
from bench.results import Result, against

CASE = "import time"
STATEMENTS = {
    "leveret": "from leveret import Client, Service",
    "faststream": "from faststream import FastStream; from faststream.rabbit import RabbitBroker",
    "eventail": "from eventail.async_service.pika import Service",
    "rabbitkit": "from rabbitkit import AsyncBroker",
    "dramatiq": "from dramatiq.brokers.rabbitmq import RabbitmqBroker",
    "celery": "from celery import Celery",
}


def run(lab):
    def trial(library):
        script = f"from time import perf_counter as now; t = now(); {STATEMENTS[library]}; print(now() - t)"
        with lab.start("-c", script, python=python_for(library)) as process:
            return Result(CASE, library, seconds=float(process.output()))

    trials = [partial(trial, library) for library in STATEMENTS if lab.includes(library)]
    for compile_first in trials:
        compile_first()
    results = {each.contender: each for each in lab.medians(*trials)}
    return [*results.values(), *against(results, "faststream", "seconds", at_most=0.5)]
