from hypothesis import given
from hypothesis import strategies as st

from tenure.supervisor.policy import partners


def levelled(holdings, count, nodes):
    for rank, source, host in partners.moves(holdings, count, nodes):
        assert rank in holdings[source] and rank not in holdings[host]
        holdings[host].add(rank)
    return holdings


@given(st.integers(2, 6), st.integers(1, 24), st.sets(st.integers(1, 5)))
def test_parts_are_lost_only_with_a_host_and_the_next_and_otherwise_all_come_back(
    nodes, count, lost
):
    own = {
        h: {r for r in range(count) if partners.owner(r, count, nodes) == h} for h in range(nodes)
    }
    whole = levelled({host: set(ranks) for host, ranks in own.items()}, count, nodes)
    assert all(whole[host] == own[host] | own[(host - 1) % nodes] for host in range(nodes))
    left = {host: set() if host in lost else set(ranks) for host, ranks in whole.items()}
    gone = {rank for rank, host in partners.sources(left, count, nodes).items() if host is None}
    assert gone == {r for h in own if {h, (h + 1) % nodes} <= lost for r in own[h]}
    assert gone or levelled(left, count, nodes) == whole


@given(st.integers(1, 6), st.integers(1, 8))
def test_a_host_owns_the_parts_that_its_own_ranks_wrote(nodes, each):
    count = nodes * each
    assert all(partners.owner(rank, count, nodes) == rank // each for rank in range(count))
