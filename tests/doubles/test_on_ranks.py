"""Collectives, attention and training on real ranks, each with a pretended GPU."""

from dataclasses import replace

import paddle
import pytest

import paddle_seqpar as sp
from paddle_seqpar import distributed, kernels

from ..context_parallel.cases import check_attention, draw_case
from ..distributed.test_collectives import check_all_to_all, check_collectives
from ..models.families import BERT, T5, bert_batch, t5_batch
from ..ranks import on_ranks, run_on_ranks
from ..training.support import llama_engine, token_batch
from . import pretend_gpu
from .nccl import COLLECTIVES
from .pretend import FLASH_OPS


@on_ranks(sep=2)
def test_collectives_over_nccl():
    group = distributed.sep_group()
    with pretend_gpu() as gpu:
        for seed, dtype in enumerate(["float32", "bfloat16", "int64"]):
            check_collectives(group, dtype, [2, 3, 2], seed, strided=bool(seed % 2))
            check_all_to_all(group, dtype, seed)
    assert all(gpu.count(name) for name in COLLECTIVES)


def check_drawn_cases(seeds):
    with pretend_gpu(capability=(9, 0)) as gpu:
        for seed in seeds:
            case = replace(
                draw_case(seed),
                dtype=("float16", "bfloat16")[seed % 2],
                dim=(3, 64, 8, 3, 64)[seed % 5],  # 64 gets FlashAttention-3
                offload=("host", "disk", None)[seed % 3],  # with none, a call reads several tiles of keys
                spread=0.0,  # scores of 100 would magnify the rounding of half precision
            )
            check_attention(replace(case, kernel=None if case.bias else "cuda"))
    assert gpu.count("offload") and gpu.count("all_to_all")


@pytest.mark.parametrize("sep", [2, 3])
def test_drawn_attention_cases_match_the_dense_reference(sep):
    run_on_ranks(check_drawn_cases, range(100 * sep, 100 * sep + 8), sep=sep)


CHUNK, HEADS, KV_HEADS, DIM = 16, 4, 2, 8


def trace_attention(chunks, **options):
    """The events of one causal forward, and of its backward, on two ranks with host offload."""
    layout = sp.SequenceLayout(chunks * CHUNK, CHUNK, order="interleaved")
    q, k, v = (paddle.ones([1, layout.local_length, n, DIM], "bfloat16") for n in (HEADS, KV_HEADS, KV_HEADS))
    q.stop_gradient = k.stop_gradient = v.stop_gradient = False
    with pretend_gpu() as gpu:
        kernels.attention_kernel(q.dtype, DIM)
        distributed.gather_json(None, layout.group)  # a group's first one links its hosts
        gpu.events.clear()
        out = sp.fpdt_attention(q, k, v, layout, offload="host", **options)
        forward, gpu.events = gpu.events, []
        out.backward(out.detach())
    return forward, gpu.events


def names_before_each(call, events):
    return [[event.name for event in events[:place]] for place, event in enumerate(events) if event.name == call]


@pytest.mark.parametrize("chunks", [2, 5])
@on_ranks(sep=2)
def test_the_calls_collectives_and_bytes_of_attention(chunks):
    forward, backward = trace_attention(chunks)
    pairs = chunks * (chunks + 1) // 2
    # A rank holds half of a chunk's tokens, and sends the other rank half of their heads, in 2 bytes an element.
    q_bytes, kv_bytes = (CHUNK // 2 * heads // 2 * DIM * 2 for heads in (HEADS, 2 * KV_HEADS))
    for events, call, sent in (
        (forward, "flash_attn", q_bytes + kv_bytes + q_bytes),  # q, k and v there, and the output back
        (backward, "flash_attn_grad", 2 * q_bytes + q_bytes + kv_bytes),  # the output and dout there, dq, dk, dv back
    ):
        assert [event.name for event in events if event.name in FLASH_OPS] == [call] * pairs
        exchanges = [event.nbytes for event in events if event.name == "all_to_all"]
        assert len(exchanges) == 2 * chunks
        assert sum(exchanges) == chunks * sent + 16 * len(exchanges)  # 16 bytes stand for the rank's own part
    others = [event.name for event in forward + backward if event.name in COLLECTIVES and event.name != "all_to_all"]
    assert not others


@pytest.mark.parametrize(
    "options", [{}, {"window": 20, "document_ids": [[0] * 27 + [1] * 30 + [-1] * 7], "dropout": 0.1}]
)
@on_ranks(sep=2)
def test_the_host_never_waits_in_attention(options):
    forward, backward = trace_attention(4, **options)
    names = [event.name for event in forward + backward]
    assert ("flashmask_attention_grad" in names) == bool(options)
    assert "host_sync" not in names


@on_ranks(sep=2)
def test_the_next_exchange_starts_before_each_block():
    chunks = 4
    forward, backward = trace_attention(chunks)
    # No chunk follows the last: it has `chunks` blocks in forward, and 1 in backward, which runs from the end.
    for call, events, in_last_chunk in (("flash_attn", forward, chunks), ("flash_attn_grad", backward, 1)):
        histories = names_before_each(call, events)
        for before in histories[:-in_last_chunk]:
            assert before.count("all_to_all") > before.count("all_to_all_wait")


def two_steps(**keys):
    engine = llama_engine(bf16=True, model={"num_hidden_layers": 2}, **keys)
    steps = [engine.train_step(token_batch(0, rows=2, length=30)) for _ in range(2)]
    return [number for step in steps for number in (step.loss, step.grad_norm)]


def two_steps_on_a_gpu(**keys):
    with pretend_gpu() as gpu:
        return two_steps(offload="host", **keys), set(gpu.names())


@pytest.mark.parametrize(("layout", "recompute"), [({"sep": 2}, True), ({"mp": 2, "sep": 2}, False)], ids=str)
def test_a_bf16_llama_with_host_offload_trains_as_in_one_cpu_process(layout, recompute):
    [expected] = run_on_ranks(two_steps)
    assert expected[2] < 0.97 * expected[0], "the second step must show the first one's update"
    for numbers, used in run_on_ranks(two_steps_on_a_gpu, recompute=recompute, **layout):
        assert numbers == pytest.approx(expected, rel=1e-2)
        assert used >= {"flash_attn_grad", "offload", "reload", "all_to_all", "fused_linear_param_grad_add"}
        assert used >= {"fused_rms_norm_ext_grad", "fused_rotary_position_embedding"}


def test_a_model_that_is_parked_on_the_host_trains_as_in_one_cpu_process():
    [expected] = run_on_ranks(two_steps)
    for numbers, _ in run_on_ranks(two_steps_on_a_gpu, recompute=True, offload_model=True, sep=2):
        assert numbers == pytest.approx(expected, rel=1e-2)


def family_steps(fields, make_batch, **keys):
    engine = llama_engine(bf16=True, model=fields, recompute=True, **keys)
    steps = [engine.train_step(make_batch(0, 20)) for _ in range(2)]
    return [number for step in steps for number in (step.loss, step.grad_norm)]


@pytest.mark.parametrize(
    ("fields", "make_batch"), [(BERT, bert_batch), (T5 | {"num_layers": 1}, t5_batch)], ids=["bert", "t5"]
)
@on_ranks()
def test_bert_and_t5_train_on_a_gpu_as_on_a_cpu(fields, make_batch):
    expected = family_steps(fields, make_batch)
    with pretend_gpu() as gpu:
        assert family_steps(fields, make_batch, offload="host") == pytest.approx(expected, rel=5e-2)
        assert "flash_attn_grad" in gpu.names() or "flash_attn_unpadded_grad" in gpu.names()
