import socket
from unittest import mock

import pytest

import paddle_seqpar as sp
from paddle_seqpar import StorageError, UsageError, distributed
from paddle_seqpar.compat import sockets
from paddle_seqpar.distributed import handshake, host_links
from paddle_seqpar.distributed.host_links import HostLinks
from tests.doubles import pretend_gpu
from tests.ranks import on_ranks


@on_ranks(sep=3)
def test_gather_json_carries_values_of_any_length():
    group = distributed.sep_group()
    values = [None, {"path": "数据/a b" * 50}, [1.5, "x "]]
    assert distributed.gather_json(values[group.rank], group) == values
    assert distributed.gather_json((1, 2), distributed.solo_group()) == [[1, 2]]


@pytest.mark.parametrize("fan_out", [1, 2])
@on_ranks(mp=2, sep=2)
def test_values_pass_through_a_tree_of_any_depth(fan_out):
    group = distributed.world_group()
    values = [str(rank) * 10 ** (2 * rank + 1) for rank in range(4)]  # the last is more than a socket holds
    with mock.patch.object(handshake, "_links_of", lambda group: HostLinks(group, fan_out)):
        assert distributed.gather_json(values[group.rank], group) == values


@on_ranks(sep=3)
def test_agreeing_costs_one_exchange_and_nothing_of_the_gpu():
    group = distributed.sep_group()
    distributed.gather_json(None, group)
    spy = mock.patch.object(handshake, "gather_json", wraps=handshake.gather_json)
    with pretend_gpu() as gpu, spy as gather, distributed.agreement(group, "attention") as facts:
        facts.update(sorted({"seq_len": 8, "causal": True}.items(), reverse=group.rank == 1))
    assert gather.call_count == 1 and not gpu.events


@on_ranks(sep=2)
def test_a_connection_that_is_no_rank_is_turned_away_and_the_port_closes():
    group, addresses = distributed.sep_group(), []

    def found_by_another():
        addresses.append((server := sockets.listener()).getsockname())
        with socket.create_connection(addresses[0]) as other:
            other.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return server

    with mock.patch.object(host_links, "listener", found_by_another):
        links = HostLinks(group, 1)
    links.send(1 - group.rank, group.rank)
    assert links.receive(1 - group.rank) == 1 - group.rank
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(addresses[0])


@pytest.mark.parametrize("is_silent", [False, True], ids=["dead", "silent"])
@on_ranks(sep=3)
def test_a_lost_rank_is_named_and_the_others_hear_at_once(is_silent):
    group = distributed.sep_group()
    links = HostLinks(group, 2)
    if group.rank == 2:
        links = links if is_silent else None
    else:
        with (
            mock.patch.object(handshake, "_links_of", lambda _: links),
            mock.patch.object(host_links, "timeout_seconds", lambda: 0.5 if is_silent and not group.rank else 999),
            pytest.raises(sp.CommunicationError, match=r"lost contact with (another rank|rank [12])") as caught,
        ):
            distributed.gather_json(None, group)
        assert is_silent or ("rank 2" in str(caught.value)) == (group.rank == 0)
    distributed.barrier(group)


@on_ranks(sep=3)
def test_a_difference_is_named_on_every_rank():
    group = distributed.sep_group()
    message = "attention: seq_len is 8 on rank 0 but 9 on rank 2; window is not given on rank 0 but 4 on rank 1"
    with pytest.raises(UsageError, match=message), distributed.agreement(group, "attention") as facts:
        facts.update([{"seq_len": 8}, {"seq_len": 8, "window": 4}, {"seq_len": 9}][group.rank], heads=2)


@pytest.mark.parametrize(
    ("raised", "seen"), [(UsageError, UsageError), (StorageError, StorageError), (KeyError, sp.CommunicationError)]
)
@on_ranks(sep=3)
def test_one_ranks_error_stops_all_with_its_cause(raised, seen):
    group = distributed.sep_group()
    with (
        pytest.raises(raised if group.rank == 1 else seen, match="line 7 is bad"),
        distributed.agreement(group, "reading"),
    ):
        if group.rank == 1:
            raise raised("line 7 is bad")
    assert distributed.gather_json(group.rank, group) == [0, 1, 2]
