"""Times attention, forward and backward, alone or on a launcher's ranks. Prints each case's best seconds as JSON.

usage: attention.py ours|paddle|torch cpu|cuda CASES_AS_JSON
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

ROUNDS = 3
ENOUGH_SECONDS = 40  # for each case; Paddle's own attention takes that long on a CPU


def paddle_case(library: str, device: str, length: int, heads: int, kv_heads: int, dim: int, **options: int) -> Any:
    import numpy as np
    import paddle

    import paddle_seqpar as sp
    from paddle_seqpar import kernels

    dtype = "float32" if device == "cpu" else "bfloat16"
    sp.init_fleet(sep=paddle.distributed.get_world_size())
    chunk_size, value_dim = 2048 if device == "cpu" else None, options.get("value_dim", dim)
    rows = options.get("batch", 1), sp.SequenceLayout(length, chunk_size).local_length
    shapes = (heads, dim), (kv_heads, dim), (kv_heads, value_dim), (heads, value_dim)
    q, k, v, dout = (paddle.randn([*rows, *shape]).astype(dtype) for shape in shapes)
    mask: dict[str, Any] = {"causal": bool(options.get("causal", True)), "window": options.get("window")}
    if "document" in options:
        mask["document_ids"] = np.arange(length)[None] // options["document"]
    if "answer" in options:  # answers of this length follow the prompt, and do not see each other
        stops = (np.arange(length) // options["answer"] + 1) * options["answer"]
        stops[: options["prompt"]] = length
        mask["startend_row_indices"] = stops.reshape(1, 1, -1, 1)

    def run() -> None:
        os.environ["OMP_NUM_THREADS"] = str(options.get("threads", 1))
        inputs = [x.detach() for x in (q, k, v)]
        for x in inputs:
            x.stop_gradient = False
        if library == "ours":
            out = sp.fpdt_attention(*inputs, sp.SequenceLayout(length, chunk_size, order="interleaved"), **mask)
        else:
            out = paddle.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        out.backward(dout)
        kernels.synchronize()

    return run


def torch_case(library: str, device: str, length: int, heads: int, kv_heads: int, dim: int) -> Any:
    import torch

    torch.set_num_threads(1)
    like = {"device": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}
    inputs = [torch.randn(1, n, length, dim, requires_grad=True, **like) for n in (heads, kv_heads, kv_heads)]
    dout = torch.randn_like(inputs[0])

    def run() -> None:
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        torch.autograd.grad(out, inputs, dout)
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def seconds_of(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


if __name__ == "__main__":
    library, device, cases = sys.argv[1:]
    make = torch_case if library == "torch" else paddle_case
    runs = [make(library, device, **case) for case in json.loads(cases)]
    # The cases take turns, so that a slow spell of the machine does not fall on one of them alone.
    rounds: list[list[float]] = []
    has_peers = "PADDLE_TRAINER_ID" in os.environ  # ranks must all run the same rounds, whatever their clocks say
    while len(rounds) < ROUNDS and (has_peers or sum(map(sum, rounds)) < ENOUGH_SECONDS * len(runs)):
        rounds.append([seconds_of(run) for run in runs])
    print(json.dumps([min(each) for each in zip(*rounds)]))
