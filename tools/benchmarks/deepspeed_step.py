"""The peer's training step: transformers' Llama under DeepSpeed-Ulysses. Run it under torchrun.

usage: deepspeed_step.py cpu|cuda LENGTH plain|lean MODEL_FIELDS_AS_JSON
`lean` adds recompute and DeepSpeed's tiled MLP and tiled loss. Rank 0 prints its best step and its peak as JSON.
"""

from __future__ import annotations

import json
import resource
import sys
import time
from functools import partial
from typing import Any

import deepspeed
import torch
import transformers
from deepspeed.runtime.sequence_parallel import ulysses_sp
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor, distributed
from torch.nn import functional

STEPS = 2
TILE = 1024


def swap(*tensors: Tensor) -> list[Tensor]:
    """Between [batch, heads, tokens, dim] and [batch, tokens, heads, dim]."""
    return [x.transpose(1, 2) for x in tensors]


def local_attention(*qkv: Tensor) -> Tensor:
    return swap(functional.scaled_dot_product_attention(*swap(*qkv), is_causal=True, enable_gqa=True))[0]


def summed_loss(model: Any, hidden: Tensor, labels: Tensor) -> Tensor:
    logits = model.lm_head(hidden)
    return functional.cross_entropy(logits.view(-1, logits.shape[-1]), labels.reshape(-1), reduction="sum")


def make_model(fields: dict[str, Any], tiles: int | None) -> Any:
    exchange = DistributedAttention(local_attention, distributed.group.WORLD, scatter_idx=2, gather_idx=1)

    def attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return exchange(*swap(q, k, v), 0), None

    transformers.AttentionInterface.register("exchanged", attention)
    config = transformers.AutoConfig.for_model(**fields, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="exchanged").train()
    if tiles:
        model.gradient_checkpointing_enable()
        for layer in model.model.layers:
            layer.mlp.forward = partial(tiled_mlp, layer.mlp, tiles)
    return model


def tiled_mlp(mlp: Any, tiles: int, x: Tensor) -> Tensor:
    return ulysses_sp.TiledMLP.apply(type(mlp).forward, mlp, x, tiles, list(mlp.parameters()))


def main(device: str, length: int, lean: bool, fields: dict[str, Any]) -> None:
    deepspeed.init_distributed("gloo" if device == "cpu" else "nccl")
    rank, share = distributed.get_rank(), length // distributed.get_world_size()
    if device == "cuda":
        torch.cuda.set_device(rank)
    tiles = max(share // TILE, 1) if lean else None
    torch.manual_seed(0)
    model = make_model(fields, tiles).to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ids = torch.randint(fields["vocab_size"], (1, share), device=device)
    positions = torch.arange(share, device=device)[None] + rank * share

    def step_seconds() -> float:
        started = time.perf_counter()
        hidden = model.model(ids, position_ids=positions).last_hidden_state
        if tiles:
            head = [model.lm_head.weight]
            total = ulysses_sp.TiledFusedLogitsLoss.apply(summed_loss, model, hidden, ids, None, tiles, head, "sum")
        else:
            total = summed_loss(model, hidden, ids)
        (total / length).backward()
        for parameter in model.parameters():
            distributed.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    seconds = min(step_seconds() for _ in range(STEPS))
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = resident if device == "cpu" else torch.cuda.max_memory_allocated()
    if rank == 0:
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "lean", json.loads(sys.argv[4]))
