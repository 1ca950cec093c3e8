from contextlib import suppress

import pytest

from leveret.errors import LeveretError
from leveret.ops.dead import DeadLetters, Selection
from tests.dead.letters import EVENTS, contents, declare_billing, fill, ids, numbered
from tests.support.rabbit import Cluster
from tests.support.vhost import Vhost
from tests.support.waiting import until


@pytest.mark.cluster
async def test_another_operator_finishes_a_replay_while_the_firsts_node_stays_down():
    with Cluster(nodes=3) as cluster, Vhost(cluster.urls[0]) as vhost:
        victim = cluster.nodes[2]
        await declare_billing(vhost.url)
        await fill(vhost.url, 3000)
        dead, kills = DeadLetters("billing", vhost.url), [victim.kill]
        await dead.replay(Selection(), limit=1)  # the history's leader is then on a node that stays
        first = DeadLetters("billing", f"{victim.url.rpartition('/')[0]}/{vhost.name}")
        with pytest.raises(LeveretError):
            await first.replay(Selection(), progress=lambda done, _: done > 500 and kills and kills.pop()())

        async def finished():
            with suppress(LeveretError):  # the broker keeps the lost operator's letters for a minute
                return await dead.replay(Selection())

        await until(finished, 150)
        assert await dead.groups() == []
        assert set(ids(await contents(vhost.url, EVENTS))) == set(numbered(range(3000)))
