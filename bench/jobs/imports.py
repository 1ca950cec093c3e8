"""The time to import what a service needs, in a new interpreter whose byte code is already compiled."""

from functools import partial
from tempfile import TemporaryDirectory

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
    with TemporaryDirectory() as byte_code:
        # pip compiles what it installs, but nothing need have compiled a checkout.
        env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": byte_code}
        trials = [partial(_trial, lab, library, env) for library in STATEMENTS if lab.includes(library)]
        for compile_first in trials:
            compile_first()
        results = {each.contender: each for each in lab.medians(*trials)}
    return [*results.values(), *against(results, "faststream", "seconds", at_most=0.5)]


def _trial(lab, library, env):
    script = f"from time import perf_counter as now; t = now(); {STATEMENTS[library]}; print(now() - t)"
    with lab.start("-c", script, python=python_for(library), env=env) as process:
        return Result(CASE, library, seconds=float(process.output()))
