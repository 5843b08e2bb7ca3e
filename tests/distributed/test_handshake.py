from unittest import mock

import pytest

import paddle_seqpar as sp
from paddle_seqpar import StorageError, UsageError, distributed
from paddle_seqpar.distributed import handshake
from tests.ranks import on_ranks


@on_ranks(sep=3)
def test_gather_json_carries_values_of_any_length():
    group = distributed.sep_group()
    values = [None, {"path": "数据/a b" * 50}, [1.5, "x "]]
    assert distributed.gather_json(values[group.rank], group) == values
    assert distributed.gather_json((1, 2), distributed.solo_group()) == [[1, 2]]


@on_ranks(sep=3)
def test_agreeing_costs_one_collective():
    group = distributed.sep_group()
    spy = mock.patch.object(handshake, "all_gather", wraps=handshake.all_gather)
    with spy as gather, distributed.agreement(group, "attention") as facts:
        facts.update(sorted({"seq_len": 8, "causal": True}.items(), reverse=group.rank == 1))
    assert gather.call_count == 1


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
