"""DPO on one pair and one device, by us or by TRL's DPOTrainer: the reference's pass, and two steps.

usage: dpo_step.py ours|trl cpu|cuda MODEL_FOLDER PAIR_AS_JSONL recompute|plain
It prints as JSON the seconds of that pass and the best step together, its peak, and the second step's loss.

TRL gets what makes it fastest and leanest here: torch's flash attention, fused AdamW, and the reference's
log-probabilities computed beforehand, so that it holds no second model either.
"""

from __future__ import annotations

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SHARED = {"max_steps": 2, "learning_rate": 1e-6, "lr_scheduler_type": "constant", "beta": 0.1, "logging_steps": 1}
LONGEST = 2**20


def timed(owner: type, method: str, wait: Callable[[], Any]) -> list[float]:
    """A list that gets the seconds of each call of the method."""
    seconds, plain = [], getattr(owner, method)

    def call(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = plain(*args, **kwargs)
        wait()
        seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, method, call)
    return seconds


def ours(device: str, model: str, pair: str, recompute: bool, folder: str) -> tuple[float, int, float]:
    from paddle_seqpar import Engine, kernels, train

    keys = {"model_name_or_path": model, "stage": "dpo", "train_dataset_path": pair, "max_seq_len": LONGEST}
    keys |= {"recompute": recompute, "bf16": device == "cuda", "output_dir": folder, "data_cache_dir": f"{folder}/data"}
    reference = timed(Engine, "compute_reference", kernels.synchronize)
    train(SHARED | keys)
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    seconds = sum(reference) + min(line["step_seconds"] for line in lines)
    return seconds, lines[-1]["peak_memory_bytes"], lines[-1]["loss"]


def trl(device: str, model: str, pair: str, recompute: bool, folder: str) -> tuple[float, int, float]:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    wait, steps = torch.cuda.synchronize if device == "cuda" else lambda: None, []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            wait()
            steps.append(time.perf_counter() - self.started)

    reference = timed(DPOTrainer, "compute_ref_log_probs", wait)
    options = {"precompute_ref_log_probs": True, "gradient_checkpointing": recompute, "optim": "adamw_torch_fused"}
    options |= {"use_cpu": device == "cpu", "bf16": device == "cuda", "save_strategy": "no", "report_to": []}
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="sdpa"),
        args=DPOConfig(folder, max_length=LONGEST, per_device_train_batch_size=1, **SHARED, **options),
        train_dataset=Dataset.from_list([json.loads(Path(pair).read_text())]),
        processing_class=AutoTokenizer.from_pretrained(model),
        callbacks=[Clock()],
    )
    trainer.train()
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = resident if device == "cpu" else torch.cuda.max_memory_allocated()
    return sum(reference) + min(steps), peak, trainer.state.log_history[1]["loss"]


if __name__ == "__main__":
    library, device, model, pair, recipe = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({"ours": ours, "trl": trl}[library](device, model, pair, recipe == "recompute", scratch)))
