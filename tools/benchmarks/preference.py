"""DPO on a pair with a long prompt, beside TRL."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import numpy as np

from .runner import PEER_ALLOCATORS, REAL, Runner, report

PROMPT, ANSWER = 3584, 255


def dpo(runner: Runner, source: Path = REAL, prompt: int = PROMPT, answer: int = ANSWER) -> None:
    """DPO on configs/real.yaml: the reference's pass and a step, for a prompt of 3,584 tokens and answers of 256"""
    model, pair, random = runner.folder / "dpo-model", runner.folder / "pair.jsonl", np.random.default_rng(0)
    runner.train(16, source=source, sep_parallel_size=1, max_steps=1, bf16=False)  # for weights that both can load
    shutil.rmtree(model, ignore_errors=True)
    runner.export(source, model)
    sizes = {"prompt": prompt, "chosen": answer, "rejected": answer}
    texts = {name: random.integers(ord("a"), ord("z"), n, np.uint8).tobytes().decode() for name, n in sizes.items()}
    pair.write_text(json.dumps(texts) + "\n")
    for recipe in ("plain", "recompute"):
        seconds, peak, loss = runner.dpo("ours", model, pair, recipe)
        report(f"paddle_seqpar, {recipe}", f"{seconds:.2f} s", f"{peak / 2**20:,.0f} MiB", f"loss {loss:.5f}")
        # The peer's time and its memory each come from the allocator settings that are best for them.
        fast, lean = (runner.dpo("trl", model, pair, recipe, PEER_ALLOCATORS[aim]) for aim in ("speed", "memory"))
        their_seconds, their_peak = min(fast[0], lean[0]), min(fast[1], lean[1])
        report(f"TRL, {recipe}", f"{their_seconds:.2f} s", f"{their_peak / 2**20:,.0f} MiB", f"loss {fast[2]:.5f}")
        report("ours: speed, and memory", f"{their_seconds / seconds:.2f}x", f"{peak / their_peak:.0%}")
