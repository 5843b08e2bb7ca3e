"""Measures paddle_seqpar beside its peers, in one run, and prints the ratios. Run it on an idle machine.

    python tools/benchmark.py                # kernel and step
    python tools/benchmark.py memory plan    # or any of the parts that --help lists

It uses the GPU where Paddle has one. The peers need the `peers` extra, here or in the Python that --peer_python names.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks import memory, preference, recurrent, speed
from benchmarks.runner import Runner

PARTS = {
    "kernel": speed.kernel,
    "threads": speed.threads,
    "masks": speed.masks,
    "heads": speed.heads,
    "delta": recurrent.kernel,
    "delta_length": recurrent.length,
    "step": speed.step,
    "real": speed.real,
    "experts": speed.experts,
    "hybrid": speed.hybrid,
    "generation": speed.generation,
    "dpo": preference.dpo,
    "memory": memory.growth,
    "plan": memory.plan_accuracy,
    "long": memory.long_step,
    "pipeline": memory.pipeline,
    "state": memory.model_state,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["kernel", "step"], help=", ".join(PARTS))
    parser.add_argument("--peer_python", default=sys.executable, help="a Python with torch, transformers and deepspeed")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmark"), help="for logs and the plot")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    runner = Runner(options.peer_python, options.output_dir)
    for part in options.parts:
        print(f"\n{PARTS[part].__doc__}", flush=True)
        PARTS[part](runner)


if __name__ == "__main__":
    main()
