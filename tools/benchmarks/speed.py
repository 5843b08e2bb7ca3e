"""Speed, as ratios to the peers and to the processor's ceiling."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

from paddle_seqpar.config.schema import Config, load_config
from paddle_seqpar.kernels.native import instruction_sets
from paddle_seqpar.planner.costs import EvenDocuments, causal_pairs

from .runner import EXPERTS, HYBRID, REAL, Runner, report

BASE = {"length": 8192, "heads": 8, "kv_heads": 8, "dim": 64}
VARIANTS = {
    "head dimension 80": {"dim": 80},
    "head dimension 96": {"dim": 96},
    "head dimension 128": {"dim": 128},
    "2 key/value heads": {"kv_heads": 2},
    "window of 2,048": {"window": 2048},
    "documents of 2,048": {"document": 2048},
}
STEP_LENGTH = 16384


def _gflops(case: dict[str, int], seconds: float) -> float:
    """Seven products of two operations for each visible pair and element of a head."""
    document = case.get("document", case["length"])
    pairs = case["length"] // document * causal_pairs(document, case.get("window"))
    return 14 * pairs * case["heads"] * case["dim"] / seconds / 1e9


def kernel(runner: Runner) -> None:
    """Attention alone: causal, forward and backward, 8,192 tokens, 8 heads of 64, one thread"""
    ceiling = runner.ceiling()
    cases = [BASE | change for change in ({}, *VARIANTS.values())]
    ours, *variants = map(_gflops, cases, runner.attention("ours", cases))
    report("paddle_seqpar", f"{ours:.1f} GFLOP/s", *[f"{ours / ceiling:.0%} of {ceiling}"] if ceiling else [])
    if "avx512" in instruction_sets() and (narrow := runner.ceiling(target="haswell")):
        rate = _gflops(BASE, *runner.attention("ours", [BASE], PADDLE_SEQPAR_ISA="avx2"))
        report("its AVX2 build", f"{rate:.1f} GFLOP/s", f"{rate / narrow:.0%} of {narrow}")
    for library in ("torch", "paddle"):
        rate = _gflops(BASE, *runner.attention(library, [BASE]))
        report(f"{library}'s own", f"{rate:.1f} GFLOP/s", f"ours is {ours / rate:.2f}x")
    for name, rate in zip(VARIANTS, variants):
        report(name, f"{rate:.1f} GFLOP/s", f"{rate / ours:.0%} of the first")
    if not runner.gpus:
        threads(runner)
    one, packed = runner.attention("ours", [BASE | {"length": 16384} | mask for mask in ({}, {"document": 1024})])
    report("16 documents in 16,384 tokens", f"{packed:.3f} s", f"{one / packed:.1f}x one document")


def threads(runner: Runner) -> None:
    """The same attention on two threads"""
    one, two = runner.attention("ours", [BASE, BASE | {"threads": 2}])
    report("two threads", f"{_gflops(BASE, two):.1f} GFLOP/s", f"{one / two:.2f}x one")
    alone, together = runner.ceiling(), runner.ceiling(cores=2)
    if alone and together:
        report("the ceiling of two cores", f"{together:.1f} GFLOP/s", f"{together / alone:.2f}x one")


def _work(config: Config) -> float:
    """The operations of a step on one document, without any recomputation."""
    model, length = config.architecture, config.max_seq_len
    extent = EvenDocuments(length, length, length)
    return 6 * model.products(extent) + 7 * model.mixing(extent)


def real(runner: Runner) -> None:
    """A training step of configs/real.yaml on one rank and one thread, beside transformers on torch"""
    config, ceiling = load_config(REAL), runner.ceiling()
    for dtype in ("float32", "bfloat16"):
        train = partial(runner.train, config.max_seq_len, source=REAL, sep_parallel_size=1, bf16=dtype == "bfloat16")
        ours, theirs = train().seconds, runner.torch_train(REAL, dtype).seconds
        share = [f"{_work(config) / ours / 1e9 / ceiling:.0%} of {ceiling}"] if ceiling else []
        report(f"paddle_seqpar, {dtype}", f"{ours:.2f} s", *share)
        report(f"torch, {dtype}", f"{theirs:.2f} s", f"ours is {theirs / ours:.2f}x")
        if not runner.gpus:
            two = train(threads=2).seconds
            report(f"paddle_seqpar, {dtype}, two threads", f"{two:.2f} s", f"{ours / two:.2f}x one")


def experts(runner: Runner) -> None:
    """A float32 training step of configs/experts.yaml on one rank and one thread, beside transformers on torch"""
    # Its third way copies an expert's weights for each token.
    _compare_step(
        runner, EXPERTS, {f"torch, {way}": {"experts_implementation": way} for way in ("grouped_mm", "eager")}
    )


def hybrid(runner: Runner) -> None:
    """A float32 training step of configs/hybrid.yaml on one rank and one thread, beside transformers on torch"""
    _compare_step(runner, HYBRID, {"torch": {}})


def _compare_step(runner: Runner, source: Path, peers: dict[str, dict[str, str]]) -> None:
    config, ceiling = load_config(source), runner.ceiling()
    ours = runner.train(config.max_seq_len, source=source, sep_parallel_size=1, bf16=False).seconds
    share = [f"{_work(config) / ours / 1e9 / ceiling:.0%} of {ceiling}"] if ceiling else []
    report("paddle_seqpar", f"{ours:.2f} s", *share)
    for label, fields in peers.items():
        theirs = runner.torch_train(source, "float32", **fields).seconds
        report(label, f"{theirs:.2f} s", f"ours is {theirs / ours:.2f}x")


def generation(runner: Runner) -> None:
    """Greedy generation with SmolLM2-135M in float32 on one thread, beside transformers on torch"""
    lengths = 16, 2048
    ours, theirs = (runner.generation(each, "HuggingFaceTB/SmolLM2-135M", *lengths) for each in ("ours", "torch"))
    for length, *both in zip(lengths, ours, theirs):
        for label, own, peer in zip((f"a prompt of {length:,} tokens", "each token after it"), *both):
            report(label, f"{1000 * own:.0f} ms", f"torch {1000 * peer:.0f} ms", f"ours is {peer / own:.2f}x")


def masks(runner: Runner) -> None:
    """A prompt of 8,192 tokens that 8 answers of 1,024 share, and heads of 192 whose v has 128; one thread"""
    base, mla = BASE | {"heads": 2, "kv_heads": 2}, {"dim": 192}
    answers, rows = {"length": 16384, "prompt": 8192, "answer": 1024}, {"length": 9216, "batch": 8}
    cases = [base | change for change in (answers, rows, mla | {"value_dim": 128}, mla)]
    shared, separate, own_size, padded = runner.attention("ours", cases)
    report("one row with a shared prompt", f"{shared:.2f} s", f"{separate / shared:.2f}x eight rows")
    report("v of 128", f"{own_size:.2f} s", f"{padded / own_size:.2f}x v of 192")


def heads(runner: Runner) -> None:
    """Attention at 16,384 tokens on two ranks of one thread: the time for each head of 64, with 1, 2 and 3 heads"""
    counts, kinds = (1, 2, 3), {"causal": 1, "not causal": 0}
    cases = [BASE | {"length": 16384, "heads": n, "kv_heads": n, "causal": c} for c in kinds.values() for n in counts]
    seconds = iter(runner.attention("ours", cases, on_ranks=True))
    for kind in kinds:
        each = [next(seconds) / count for count in counts]
        report(kind, *(f"{time:.3f} s, {time / each[1]:.2f}x" for time in each))


def step(runner: Runner) -> None:
    """A training step of configs/bench.yaml at 16,384 tokens, on ranks of one thread"""
    ceiling, work = runner.ceiling(), _work(runner.config(STEP_LENGTH))

    def compare(label: str, seconds: float, recipe: str) -> None:
        peer = runner.peer_train(STEP_LENGTH, recipe).seconds
        share = (
            [f"{work / seconds / 1e9 / (ceiling * runner.ranks):.0%} of {runner.ranks} x {ceiling}"] if ceiling else []
        )
        report(label, f"{seconds:.2f} s", *share)
        report(f"DeepSpeed-Ulysses, {recipe}", f"{peer:.2f} s", f"ours is {peer / seconds:.2f}x")

    plain = runner.train(STEP_LENGTH).seconds
    if not runner.gpus:
        clocked = runner.train(STEP_LENGTH, clocked=True).seconds
        clocks = [json.loads(path.read_text())[-1] for path in runner.last_run.glob("collectives-*.json")]
        cost, with_waits = sum(map(min, zip(*clocks))), sum(map(sum, clocks)) / len(clocks)
        report("collectives; with waits for the other rank", f"{cost / clocked:.1%}", f"{with_waits / clocked:.1%}")
    compare("paddle_seqpar", plain, "plain")
    kept = runner.train(STEP_LENGTH, recompute=True).seconds
    offloaded = runner.train(STEP_LENGTH, recompute=True, offload="disk").seconds
    report("paddle_seqpar, recompute", f"{kept:.2f} s", f"disk adds {offloaded / kept - 1:.1%}")
    compare("paddle_seqpar, recompute and disk offload", offloaded, "lean")
    parked = runner.train(STEP_LENGTH, recompute=True, offload="disk", offload_model=True).seconds
    report("the same with offload_model", f"{parked:.2f} s", f"adds {parked / kept - 1:.1%} in all")
    if runner.ranks > 1:
        alone = runner.train(STEP_LENGTH, sep_parallel_size=1).seconds
        report("paddle_seqpar on one rank", f"{alone:.2f} s", f"two are {alone / plain:.2f}x")
