from unittest import mock

import pytest

from paddle_seqpar import StorageError, UsageError, comm
from paddle_seqpar.comm import handshake
from tests.ranks import on_ranks


@on_ranks(sep=3)
def test_gather_json_carries_values_of_any_length():
    group = comm.sep_group()
    values = [None, {"path": "数据/a b" * 50}, [1.5, "x "]]
    assert comm.gather_json(values[group.rank], group) == values
    assert comm.gather_json((1, 2), comm.solo_group()) == [[1, 2]]


@on_ranks(sep=3)
def test_agreeing_costs_one_collective():
    group = comm.sep_group()
    spy = mock.patch.object(handshake, "all_gather", wraps=handshake.all_gather)
    with spy as gather, comm.agreement(group, "attention") as facts:
        facts.update(sorted({"seq_len": 8, "causal": True}.items(), reverse=group.rank == 1))
    assert gather.call_count == 1


@on_ranks(sep=3)
def test_a_difference_is_named_on_every_rank():
    group = comm.sep_group()
    message = "attention: seq_len is 8 on rank 0 but 9 on rank 2; window is not given on rank 0 but 4 on rank 1"
    with pytest.raises(UsageError, match=message), comm.agreement(group, "attention") as facts:
        facts.update([{"seq_len": 8}, {"seq_len": 8, "window": 4}, {"seq_len": 9}][group.rank], heads=2)


@pytest.mark.parametrize(
    ("raised", "seen"), [(UsageError, UsageError), (StorageError, StorageError), (KeyError, comm.CommunicationError)]
)
@on_ranks(sep=3)
def test_one_ranks_error_stops_all_with_its_cause(raised, seen):
    group = comm.sep_group()
    with pytest.raises(raised if group.rank == 1 else seen, match="line 7 is bad"), comm.agreement(group, "reading"):
        if group.rank == 1:
            raise raised("line 7 is bad")
    assert comm.gather_json(group.rank, group) == [0, 1, 2]
