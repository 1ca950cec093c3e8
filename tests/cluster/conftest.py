import pytest

from tests.support.rabbit import Cluster


@pytest.fixture(scope="module")
def three_nodes():
    with Cluster(nodes=3) as cluster:
        yield cluster
