"""The self-test passes on a sound pretended GPU, and each of its parts notices a fault planted for it."""

import itertools

import pytest
from paddle import _C_ops

from paddle_seqpar import distributed, kernels
from paddle_seqpar.cli.selftest import all_probes, attention, rates
from paddle_seqpar.cli.selftest.step import TrainingStep
from paddle_seqpar.cli.selftest.tokenwise import tokenwise_probes
from paddle_seqpar.cli.selftest.transfers import collective_probes, offload_probes, pipeline_probes
from paddle_seqpar.compat import runtime
from paddle_seqpar.distributed.nccl import NcclTransport
from paddle_seqpar.kernels.cuda import flash_ops
from paddle_seqpar.offload import ChunkedTensor, transfers
from tests.doubles import Violation, pretend_gpu
from tests.doubles.nccl import Work
from tests.doubles.pretend import FLASH_OPS, FUSED_OPS
from tests.ranks import on_ranks, run_on_fresh_ranks


def is_sound(probe):
    return probe.measure() >= 0 if probe.report else probe.measure() <= probe.allowed


def failures(probes):
    return [probe.subject for probe in probes if not probe.obstacle and not is_sound(probe)]


def first(probes, subject):
    return [next(probe for probe in probes if probe.subject == subject)]


def test_one_sound_gpu_passes(monkeypatch):
    monkeypatch.setattr(attention, "default_chunk_size", lambda *_: 256)  # the doubles hold all of a block's scores
    monkeypatch.setitem(rates._SIZES, "cuda", (64, 64))
    with pytest.MonkeyPatch.context() as patch, pretend_gpu(capability=(9, 0), name="NVIDIA H200") as gpu:
        patch.setattr(attention, "float_dtypes", lambda: ["float32", "bfloat16"])
        passed_over, reports = [], []
        for probe in all_probes(1):
            passed_over += [probe.subject] if probe.obstacle else []
            reports += [probe.report] if probe.report else []
            assert not failures([probe]), probe
    collectives = ["all-gather", "reduce-scatter", "all-reduce", "broadcast", "all-to-all"]
    assert passed_over == ["attention", *collectives, "shared heads", "pipeline", "pipeline", "all-to-all rate"]
    assert reports[:2] == [
        "FlashAttention-3, because this GPU has compute capability 9.0",
        "{} TFLOP/s, of a peak of 989",
    ]
    assert set(gpu.names()) >= {*FLASH_OPS, *FUSED_OPS, "offload", "reload", "upload"} - set(
        flash_ops.FlashAttention2.masked_ops
    )


def check_on_pretended_gpus(ranks, capability):
    with pytest.MonkeyPatch.context() as patch, pretend_gpu(capability):
        patch.setenv("PADDLE_DISTRI_BACKEND", "gloo")
        patch.setattr(attention, "default_chunk_size", lambda *_: 256)
        patch.setitem(rates._SIZES, "cuda", (64, 64))
        return failures(all_probes(ranks))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "capability"), [(2, (7, 0)), (4, (8, 0))])
def test_several_sound_gpus_pass(ranks, capability):
    assert run_on_fresh_ranks(ranks, check_on_pretended_gpus, ranks, capability) == [[]] * ranks


def test_an_older_gpu_says_why_it_has_no_flash_attention_and_is_not_given_bfloat16():
    with pretend_gpu(capability=(7, 0)):
        probes = [*attention.kernel_probes(), *tokenwise_probes()]
    assert "needs compute capability 8.0" in probes[0].obstacle
    assert not [probe for probe in probes if "bfloat16" in probe.setting]


def test_dropout_that_backward_draws_again_is_noticed():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        seeds, real = iter(range(10**6)), flash_ops._seed_offset
        patch.setattr(flash_ops, "_seed_offset", lambda call: real(call._replace(seed=next(seeds))))
        assert failures(first(attention.kernel_probes(), "dropout replay"))


def test_a_backward_that_adds_in_no_fixed_order_is_noticed():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        probes, real = first(attention.kernel_probes(), "deterministic attention"), _C_ops.flash_attn_grad
        factors = itertools.cycle([1.0, 1.01])
        patch.setattr(_C_ops, "flash_attn_grad", lambda *a: [x * next(factors) for x in real(*a)])
        assert probes[0].measure() == float("inf")


def test_flashmask_that_reads_only_two_of_four_bounds_is_noticed():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        probes, real = first(attention.kernel_probes(), "FlashMask, sinks, v's size"), _C_ops.flashmask_attention
        assert not failures(probes)
        patch.setattr(_C_ops, "flashmask_attention", lambda q, k, v, b, *a: real(q, k, v, b[..., :2].contiguous(), *a))
        assert failures(probes)


def test_a_fused_op_with_another_convention_is_noticed():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        real = _C_ops.fused_rotary_position_embedding
        patch.setattr(_C_ops, "fused_rotary_position_embedding", lambda *a: real(*a[:6], not a[6], *a[7:]))
        assert failures(tokenwise_probes()) == ["rotary"] * 3 + ["interleaved rotary"] * 3


def test_an_update_that_misreads_its_rate_is_noticed():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        real = _C_ops.adamw_
        patch.setattr(_C_ops, "adamw_", lambda weight, grad, rate, *rest: real(weight, grad, 0 * rate, *rest))
        assert failures(tokenwise_probes()) == ["AdamW"]


def test_a_fused_op_with_other_arguments_is_not_called():
    with pretend_gpu() as gpu, pytest.MonkeyPatch.context() as patch:
        real = runtime.argument_count
        patch.setattr(runtime, "argument_count", lambda op: real(op) + (op in FUSED_OPS))
        assert not failures(probe for probe in tokenwise_probes() if probe.setting != "float16")
    assert not set(gpu.names()) & set(FUSED_OPS)


def test_a_grouped_product_that_reads_the_wrong_rows_is_noticed():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        real = _C_ops.batched_gemm
        patch.setattr(_C_ops, "batched_gemm", lambda a, b, sizes, *flags: real(a, b, sizes[::-1], *flags))
        assert failures(tokenwise_probes()) == ["experts' linear"]


def test_a_reload_that_is_not_waited_for_is_noticed():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        reloads = []
        patch.setattr(transfers._Reload, "__call__", lambda self: reloads.append(self) or self._tensor)
        assert failures(first(offload_probes(), "offload"))


def test_a_weight_gradient_that_forgets_earlier_chunks_is_noticed(monkeypatch):
    step, real = TrainingStep("bfloat16"), kernels.add_matmul
    monkeypatch.setattr(kernels, "add_matmul", lambda total, *a, **k: real(total.zero_(), *a, **k))
    assert failures([step.probe("none")])


def test_split_weights_that_miss_their_update_are_noticed(monkeypatch):
    step, real = TrainingStep("bfloat16"), ChunkedTensor.put

    def first_weight_stays(self, key, *rest, **options):
        return None if key == "weight" and key in self else real(self, key, *rest, **options)

    monkeypatch.setattr(ChunkedTensor, "put", first_weight_stays)
    assert failures([step.probe("disk", offload_model=True)])


@on_ranks(sep=2)
def test_a_collective_that_goes_wrong_is_noticed():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        assert not failures([*collective_probes(), *pipeline_probes("host")])
        patch.setattr(NcclTransport, "all_reduce", lambda self, x, op: distributed.Pending.done(x))
        assert failures(collective_probes()) == ["all-reduce"]


@on_ranks(sep=2)
def test_a_pipeline_whose_transfers_are_not_waited_for_is_noticed():
    with pytest.raises(Violation, match="freed before"), pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Work, "wait", lambda work: work.task.name == "recv" or work.task.wait())
        assert failures(pipeline_probes("host")) == ["pipeline"] * 2
