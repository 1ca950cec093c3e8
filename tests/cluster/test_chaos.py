"""Short versions of `make chaos`."""

import pytest

from chaos.faults import SHARES
from chaos.run import Options, run

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


def test_nothing_is_lost_through_every_kind_of_fault(three_nodes, tmp_path):
    verdict = run(three_nodes, Options(messages=30_000, faults=len(SHARES), time_limit=480), tmp_path)
    assert verdict.failures == []
    assert verdict.faults.keys() == SHARES.keys()
    assert len(verdict.confirmed) == 30_000
    assert len(verdict.requeued) == 300


def test_the_checker_catches_a_worker_that_acks_early(three_nodes, tmp_path):
    verdict = run(three_nodes, Options(seed=43, messages=8000, faults=2, ack_early=True, time_limit=480), tmp_path)
    assert verdict.faults["kill_worker"]
    assert verdict.lost
    assert "never came out" in verdict.failures[0]
