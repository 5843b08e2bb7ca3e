"""Seeded attention problems, checked on each rank against the dense reference."""

from dataclasses import dataclass, replace

import numpy as np
import paddle

import paddle_seqpar as sp
from paddle_seqpar import distributed, kernels
from tests import reference
from tests.reference import as_array, as_tensor

TOLERANCE = {"float32": 2e-4, "float64": 1e-9, "float16": 1e-2, "bfloat16": 6e-2}


def draw_documents(rng, batch, length):
    """Runs with ids in any order, some of them padding."""
    runs = np.cumsum(rng.random((batch, length)) < rng.choice([0.02, 0.15]), axis=1)
    ids = rng.permutation(runs.max() + 1)
    return np.where(rng.random(ids.size) < 0.2, -1, ids)[runs]


def draw_row_indices(rng, batch, heads, sq, sk, causal):
    """Any of FlashMask's forms. The bounds change at every key, or hold for runs of keys so that whole tiles hide."""
    shape = batch, heads, sk, rng.choice([1, 2] if causal else [2, 4])
    bounds = rng.integers(-sq // 4, sq + sq // 4 + 1, shape).clip(0, sq)
    if shape[3] > 1 and rng.random() < 0.8:  # otherwise many ranges end before they start
        bounds = np.sort(bounds)[..., {2: [0, 1] if causal else [1, 0], 4: [2, 3, 0, 1]}[shape[3]]]
    run_starts = np.maximum.accumulate(np.arange(sk) * (rng.random(sk) < rng.choice([3 / sk, 0.2, 1])))
    return bounds[:, :, run_starts].astype(np.int32)


def shared_prompt(prompt, *answers):
    """Indices `[1, 1, length, 1]` and positions `[1, length]` for answers that see the prompt and not each other."""
    stops = prompt + np.cumsum(answers)
    positions = np.concatenate([np.arange(prompt), *(prompt + np.arange(size) for size in answers)])
    return np.repeat([stops[-1], *stops], [prompt, *answers]).reshape(1, 1, -1, 1), positions[None]


@dataclass(frozen=True)
class Case:
    seed: int = 0
    length: int = 40
    kv_length: int | None = None
    chunk: int = 16
    order: str = "interleaved"
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    dim: int = 8
    value_dim: int | None = None
    causal: bool = True
    window: int | None = None
    documents: bool = False
    mask_heads: int = 0  # of the row indices, if there are any
    bias: bool = False
    sinks: bool = False
    scale: float | None = None
    spread: float = 0.0  # added to the scores of the later half of the keys
    dtype: str = "float32"
    kernel: str | None = None
    offload: str | None = None


def draw_case(seed, **fixed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    length, kv_heads = pick(1, 3, 17, 31, 48, 67, 97), pick(1, 1, 2, 3, 5)
    case = Case(
        seed=seed,
        length=length,
        kv_length=pick(None, None, None, 2, 29, 80),
        chunk=pick(12, 16, 25, 40, 200),
        order=pick("interleaved", "interleaved", "contiguous"),
        batch=pick(1, 3),
        heads=kv_heads * pick(1, 2, 3),
        kv_heads=kv_heads,
        dim=pick(3, 8, 16, 40, 256),
        causal=pick(True, False),
        window=pick(None, None, 1, 7, 30),
        documents=pick(True, False),
        bias=pick(False, False, True),
        scale=pick(None, 0.1),
        spread=pick(0.0, 0.0, 100.0, -100.0),
        offload=pick(None, None, "disk"),
    )
    newer = {
        "mask_heads": pick(0, 0, 0, 1, 1, 1, kv_heads, case.heads),
        "value_dim": pick(None, None, 5, 24),
        "sinks": pick(False, False, True) and not case.spread,  # far from the scores, they would do nothing or all
    }
    return replace(case, **newer | fixed)


def leaf(array, dtype="float32"):
    tensor = as_tensor(array, dtype)
    tensor.stop_gradient = False
    return tensor


def summed(tensor, *groups):
    for group in groups:
        tensor = distributed.all_reduce(tensor.detach().clone(), group)
    return tensor


def check_attention(case, group=None):
    """Flash attention has no float32, so on a GPU such a case also runs in bfloat16, on the cuda kernel."""
    _check_as_given(case, group)
    if case.dtype == "float32" and not kernels.kernel_obstacle("cuda", paddle.bfloat16, case.dim):
        # Scores of 100 would magnify the rounding.
        _check_as_given(replace(case, dtype="bfloat16", kernel="cuda", bias=False, spread=0.0), group)


def _check_as_given(case, group):
    rng = np.random.default_rng(case.seed)
    sq, sk = case.length, case.kv_length or case.length
    q, k = (
        rng.standard_normal((case.batch, sq, case.heads, case.dim)),
        rng.standard_normal((case.batch, sk, case.kv_heads, case.dim)),
    )
    v, dout = (rng.standard_normal((*x.shape[:3], case.value_dim or case.dim)) for x in (k, q))
    if case.spread:
        root = (abs(case.spread) / (case.scale or case.dim**-0.5)) ** 0.5
        q[..., 0], k[..., 0] = root, np.sign(case.spread) * root * (np.arange(sk) >= sk // 2)[:, None]
    q, k, v, dout = (as_array(as_tensor(x, case.dtype)) for x in (q, k, v, dout))
    options = {"causal": case.causal, "window": case.window, "scale": case.scale}
    if case.documents:
        options["document_ids"] = draw_documents(rng, case.batch, sq)
        if case.kv_length:
            options["kv_document_ids"] = draw_documents(rng, case.batch, sk)
    if case.mask_heads:
        options["startend_row_indices"] = draw_row_indices(rng, case.batch, case.mask_heads, sq, sk, case.causal)
    bias = rng.standard_normal((case.heads, sq + sk - 1)).astype(np.float32) if case.bias else None
    sinks = 2 * rng.standard_normal(case.heads).astype(np.float32) if case.sinks else None
    expected = reference.attention(q, k, v, dout, bias=bias, sinks=sinks, **options)

    layout = keys = sp.SequenceLayout(sq, case.chunk, group, case.order)
    if case.kv_length:
        options["kv_layout"] = keys = sp.SequenceLayout(sk, case.chunk + 5, group)
    wide = "float64" if case.dtype == "float64" else "float32"
    trained = {name: None if x is None else leaf(x, wide) for name, x in (("bias", bias), ("sinks", sinks))}
    inputs = [leaf(x, case.dtype) for x in (q, k, v)]
    local = [side.shard(x) for side, x in zip((layout, keys, keys), inputs)]
    out = sp.fpdt_attention(*local, layout, kernel=case.kernel, offload=case.offload, **options, **trained)
    assert out.dtype == inputs[0].dtype
    assert not as_array(out)[:, ~layout.valid.numpy()].any()
    whole = layout.gather(out)
    whole.backward(as_tensor(dout, case.dtype))

    of_trained = (None if x is None else summed(x.grad, layout.group) for x in trained.values())
    actual = reference.Attention(whole, None, *(x.grad for x in inputs), *of_trained)
    reference.assert_attention_close(actual, expected, TOLERANCE[case.dtype], case)
