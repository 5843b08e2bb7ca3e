"""The peer's training step on one device: transformers' model, with torch's flash attention and fused AdamW.

usage: torch_step.py cpu|cuda STEPS LENGTH float32|bfloat16 MODEL_FIELDS_AS_JSON
bfloat16 is autocast. It prints its best step and its peak as JSON.
"""

from __future__ import annotations

import json
import resource
import sys
import time
from typing import Any

import torch
import transformers


def main(device: str, steps: int, length: int, dtype: str, fields: dict[str, Any]) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**fields, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.randint(256, (1, length), device=device)

    def step_seconds() -> float:
        started = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU
        return time.perf_counter() - started

    seconds = min(step_seconds() for _ in range(steps))
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = resident if device == "cpu" else torch.cuda.max_memory_allocated()
    print(json.dumps({"seconds": seconds, "peak_bytes": peak}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], json.loads(sys.argv[5]))
