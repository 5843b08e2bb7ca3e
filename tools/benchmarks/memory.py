"""Peak memory against length, beside the peer's and the planner's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from paddle_seqpar.planner.costs import Run
from paddle_seqpar.planner.memory import MIB, estimate_memory

from .runner import Runner, Step, report

LENGTHS = (8192, 16384, 32768)
PEER = "DeepSpeed-Ulysses, recompute and tiling"
SETTINGS = {
    "paddle_seqpar, recompute": {"recompute": True},
    "paddle_seqpar, recompute and disk offload": {"recompute": True, "offload": "disk"},
}
PLANNED = [
    (8192, {}),
    (8192, {"recompute": True}),
    (32768, {"recompute": True}),
    (32768, {"recompute": True, "offload": "disk"}),
    (4096, {"sep_parallel_size": 1, "per_device_train_batch_size": 2, "offload": "disk"}),
    (4096, {"sep_parallel_size": 1, "tensor_model_parallel_size": 2, "gradient_accumulation_steps": 2}),
    (4096, {"bf16": True, "recompute": True, "model.num_hidden_layers": 6}),
]
OFFLOADED = {"recompute": True, "offload": "disk", "max_steps": 1}
PLANNED += [
    (4096, OFFLOADED | {"offload_model": True, "max_steps": 2}),
    (4096, {"recompute": True, "sharding": "stage3"}),
]
LONG, DOCUMENT = (2**17, 2**20), 1024
PIPELINED = (2**14, 2**16)
TINY_LLAMA = {
    "model.vocab_size": 32000,
    "model.hidden_size": 2048,
    "model.intermediate_size": 5632,
    "model.num_attention_heads": 32,
}


def growth(runner: Runner) -> None:
    """Peak memory of a rank over two steps of configs/bench.yaml, at 8,192, 16,384 and 32,768 tokens"""
    peaks: dict[str, list[int]] = {}

    def add(name: str, steps: list[Step]) -> None:
        peaks[name] = [step.peak_bytes for step in steps]
        slope, peers = ((each[-1] - each[0]) / (LENGTHS[-1] - LENGTHS[0]) for each in (peaks[name], peaks[PEER]))
        sizes = " / ".join(f"{peak / MIB:,.0f}" for peak in peaks[name])
        report(name, f"{sizes} MiB", f"{slope / 1000:.2f} kB a token", f"{slope / peers:.1%} of the peer's")

    add(PEER, [runner.peer_train(length, "lean", tuned_for="memory") for length in LENGTHS])
    for name, keys in SETTINGS.items():
        add(name, [runner.train(length, **keys) for length in LENGTHS])
    _plot(peaks, runner.folder / "memory.png")


def plan_accuracy(runner: Runner) -> None:
    """The planner's peak beside the measured one, for configs/bench.yaml with these changes"""
    for length, keys in PLANNED:
        if runner.config(length, **keys).world_size <= runner.ranks:
            compare_with_plan(runner, length, keys)


def long_step(runner: Runner) -> None:
    """One step of configs/bench.yaml on packed documents of 1,024 tokens, with recompute and disk offload"""
    short, long = (compare_with_plan(runner, length, OFFLOADED, DOCUMENT) for length in LONG)
    report("growth", f"{(long.peak_bytes - short.peak_bytes) / (LONG[1] - LONG[0]):.0f} bytes a token")
    report("the steps", f"{short.seconds:.0f} s", f"{long.seconds:.0f} s", f"{long.seconds / short.seconds:.1f}x")


def pipeline(runner: Runner) -> None:
    """The larger peak of two pipeline stages, on packed documents of 1,024 tokens, with recompute and disk offload"""
    keys = OFFLOADED | {"sep_parallel_size": 1, "pipeline_model_parallel_size": 2, "gradient_accumulation_steps": 2}
    for length in PIPELINED:
        config, peak = runner.config(length, **keys), runner.train(length, document=DOCUMENT, **keys).peak_bytes
        whole = Run(config, config.architecture, runner.device).hidden_bytes
        report(f"{length:,} tokens", f"{peak / MIB:,.0f} MiB", f"one state: {whole / MIB:,.0f} MiB")


def model_state(runner: Runner) -> None:
    """Two full fine-tuning steps of TinyLlama's shape with offload_model, on one rank, at 256 tokens"""
    keys = TINY_LLAMA | OFFLOADED | {"offload_model": True, "sep_parallel_size": 1, "max_steps": 2}
    depths = [keys | {"model.num_hidden_layers": layers} for layers in (4, 22)]
    few, many = (compare_with_plan(runner, 256, each).peak_bytes for each in depths)
    small, large = (Run(c, c.architecture, runner.device).parameters for c in (runner.config(256, **k) for k in depths))
    report(f"from {small:,} parameters to {large:,}", f"{(many - few) / (large - small):.2f} bytes each")


def compare_with_plan(runner: Runner, length: int, keys: dict[str, Any], document: int | None = None) -> Step:
    config, step = runner.config(length, **keys), runner.train(length, document=document, **keys)
    memory = estimate_memory(Run(config, config.architecture, runner.device, document))
    planned = memory.total - (memory.runtime if runner.gpus else 0)  # a GPU reports only what Paddle allocates
    print(f"  {length:,} tokens {keys or ''}")
    sizes = f"measured {step.peak_bytes / MIB:,.0f} MiB", f"planned {planned / MIB:,.0f} MiB"
    report("", *sizes, f"{planned / step.peak_bytes - 1:+.1%}")
    return step


def _plot(peaks: dict[str, list[int]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    for name, values in peaks.items():
        axes.plot(LENGTHS, [peak / MIB for peak in values], marker="o", label=name)
    axes.set(xlabel="tokens in the sequence", ylabel="peak memory of a rank (MiB)", ylim=(0, None))
    axes.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
    report("the plot", str(path))
