"""What a training step asks of a GPU: calls, waits of the host, and bytes to and from the host."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.amp import debugging

from paddle_seqpar import distributed, kernels

from ..training.support import llama_engine
from . import pretend_gpu
from .pretend import FLASH_OPS, FUSED_OPS

LAYERS, CHUNKS, CHUNK = 2, 5, 8
LONG, PACKED = CHUNKS * CHUNK, 6  # the tokens of a document
ALL_KEYS = {"offload_device_budget": 2**20}


@cache
def step_counts(document, **keys):
    distributed.init_fleet()
    places = np.arange(LONG)[None]
    batch = {"input_ids": places % 7, "document_ids": places // document}
    with pretend_gpu(capability=(9, 0)) as gpu:
        model = {"num_hidden_layers": LAYERS}
        engine = llama_engine(bf16=True, recompute=True, chunk_size=CHUNK, model=model, offload="host", **keys)
        kernels.attention_kernel(paddle.bfloat16, engine.config.architecture.facts()["head_dim"])  # its trial calls
        gpu.events.clear()
        gpu.stalls.clear()
        result = engine.train_step(batch)
    return SimpleNamespace(
        numbers=(result.loss, result.grad_norm),
        flash=gpu.count(*FLASH_OPS),
        fused=gpu.count(*FUSED_OPS),
        uploads=gpu.count("upload"),
        host_waits=gpu.count("host_sync"),
        to_host=gpu.nbytes("offload"),
        from_host=gpu.nbytes("reload"),
        stalls=gpu.stalls["reload"],
    )


@pytest.mark.parametrize(
    ("document", "keys", "calls", "uploads", "to_host", "from_host"),
    [
        (LONG, {}, CHUNKS * (CHUNKS + 1) // 2, 18, 35_232, 53_920),  # one for each pair
        (LONG, ALL_KEYS, 2 * CHUNKS - 1, 18, 19_872, 31_392),  # two for each row but the first
        (PACKED, {}, 8, 30, 26_976, 37_472),  # three documents cross into the next chunk
    ],
    ids=["long", "long with its keys on the device", "packed"],
)
def test_a_step_stays_within_its_counts(document, keys, calls, uploads, to_host, from_host):
    counts = step_counts(document, **keys)
    assert counts.flash == 2 * LAYERS * calls  # forward and backward
    assert counts.fused <= 48 * CHUNKS
    assert counts.uploads <= uploads  # ids, positions and labels, and each pair's mask once for all layers
    assert counts.host_waits <= 2  # for the loss and the gradient's norm
    assert counts.to_host <= to_host and counts.from_host <= from_host
    # The first fetches of each stage, and each chunk's gradient at the head and at the embedding.
    assert counts.stalls <= 20 + 2 * CHUNKS


def test_joined_keys_change_no_result():
    assert step_counts(LONG, **ALL_KEYS).numbers == pytest.approx(step_counts(LONG).numbers, rel=5e-3)


def test_a_merge_is_a_few_small_kernels_and_two_passes_over_the_output():
    state, part = (kernels.SoftmaxState.empty(paddle.ones([1, 4, 2, 8])) for _ in range(2))
    part.out = part.out.astype("bfloat16")
    with pretend_gpu(), debugging.collect_operator_stats():
        state.merge(part)
        launches = {
            op: sum(map(int, row.split(","))) for op, row in paddle.base.core.get_low_precision_op_list().items()
        }
    views = launches.pop("transpose2") + launches.pop("unsqueeze2")
    assert views == 2 and sum(launches.values()) <= 9, launches
