"""Greedy generation in float32 on one thread: the seconds for each prompt, and for each new token after it.

usage: generation.py ours|torch cpu|cuda MODEL LENGTH...
A token's time is the median from one pass of the model to the next, in the best of some rounds.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

NEW_TOKENS, ROUNDS = 24, 3
Generate = Callable[[list[int], int], object]


def ours(device: str, name: str, on_pass: Callable[[], None]) -> Generate:
    import paddle_seqpar as sp
    from paddle_seqpar.generation.decoder import DecoderStepper
    from paddle_seqpar.kernels import tune_process

    def logits(*arguments: Any, plain: Callable[..., Any] = DecoderStepper.logits) -> Any:
        on_pass()
        return plain(*arguments)

    DecoderStepper.logits = logits
    sp.init_fleet()
    tune_process()  # as the commands do
    config = {"model_name_or_path": name}
    engine = sp.Engine(sp.build_model(config), config)
    return lambda ids, count: engine.generate(ids, top_k=1, max_new_tokens=count, stop_token=[])


def torch(device: str, name: str, on_pass: Callable[[], None]) -> Generate:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    model.register_forward_pre_hook(lambda *_: on_pass())
    return lambda ids, count: model.generate(
        torch.tensor([ids], device=device), do_sample=False, max_new_tokens=count, eos_token_id=None
    ).tolist()


def main(library: str, device: str, name: str, *lengths: str) -> None:
    starts: list[float] = []
    generate = {"ours": ours, "torch": torch}[library](device, name, lambda: starts.append(time.perf_counter()))

    def seconds(length: int) -> tuple[float, float]:
        starts[:] = [time.perf_counter()]
        generate(list(range(100, 100 + length)), 2 + NEW_TOKENS)
        return starts[2] - starts[0], np.median(np.diff(starts[2:]))

    seconds(16)
    print(json.dumps([np.min([seconds(int(n)) for _ in range(ROUNDS)], 0).tolist() for n in lengths]))


if __name__ == "__main__":
    main(*sys.argv[1:])
