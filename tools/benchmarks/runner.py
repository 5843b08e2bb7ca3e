"""Starts each measurement, ours or a peer's, and reads its result."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from paddle_seqpar.config.schema import Config, load_config

HERE = Path(__file__).parent
CONFIG = HERE.parents[1] / "configs" / "bench.yaml"
REAL = CONFIG.with_name("real.yaml")
EXPERTS = CONFIG.with_name("experts.yaml")
HYBRID = CONFIG.with_name("hybrid.yaml")
# Our commands tune their allocator, so a peer gets the settings of glibc's that are best for what is measured.
PEER_ALLOCATORS = {
    "memory": {"MALLOC_MMAP_THRESHOLD_": "131072"},
    "speed": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
}


@dataclass(frozen=True)
class Step:
    seconds: float  # of the best step
    peak_bytes: int


class Runner:
    def __init__(self, peer_python: str, folder: Path) -> None:
        self.peer_python, self.folder = peer_python, folder.absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.last_run = self.folder / "train"
        self._steps: dict[Any, Step] = {}  # parts of one run share their measurements

    @cached_property
    def gpus(self) -> int:
        return int(self._last_line([sys.executable, "-c", "import paddle; print(paddle.device.cuda.device_count())"]))

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def ranks(self) -> int:
        return 1 if self.gpus == 1 else 2

    def ceiling(self, cores: int = 1, target: str = "native") -> float | None:
        """The GFLOP/s of that many CPU cores at once, which may be less than that many times one's."""
        if self.gpus or not shutil.which("cc"):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            program = Path(scratch, "ceiling")
            self._last_line(["cc", "-O2", f"-march={target}", "-ffp-contract=fast", HERE / "ceiling.c", "-o", program])
            copies = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(cores)]
            return sum(float(copy.communicate()[0]) for copy in copies)

    def attention(
        self, library: str, cases: list[dict[str, int]], on_ranks: bool = False, **variables: str
    ) -> list[float]:
        python = self.peer_python if library == "torch" else sys.executable
        program = [python, *self._launcher * on_ranks, HERE / "attention.py"]
        return json.loads(self._last_line([*program, library, self.device, json.dumps(cases)], variables))

    def delta_rule(self, library: str, *sizes: int) -> float:
        python = sys.executable if library == "ours" else self.peer_python
        command = [python, HERE / "delta_rule.py", library, self.device, *sizes]
        return float(self._last_line(command, PEER_ALLOCATORS["speed"]))  # for both: no command tunes ours here

    def generation(self, library: str, name: str, *lengths: int) -> list[list[float]]:
        python = sys.executable if library == "ours" else self.peer_python
        command = [python, HERE / "generation.py", library, self.device, name, *lengths]
        return json.loads(self._last_line(command, None if library == "ours" else PEER_ALLOCATORS["speed"]))

    def config(self, length: int, source: Path = CONFIG, **keys: Any) -> Config:
        return load_config(source, self._overrides(length, keys))

    def train(
        self,
        length: int,
        clocked: bool = False,
        source: Path = CONFIG,
        threads: int = 1,
        document: int | None = None,
        **keys: Any,
    ) -> Step:
        """Our step on one long document, so that no attention is skipped, or on packed ones of `document` tokens."""
        overrides = self._overrides(length, keys)
        name = json.dumps([source.name, threads, document, overrides], sort_keys=True)
        if name in self._steps and not clocked:
            return self._steps[name]
        text = self._write_text(length, document)
        overrides |= {"train_dataset_path": text, "output_dir": self.last_run, "data_cache_dir": self.last_run / "data"}
        shutil.rmtree(self.last_run, ignore_errors=True)
        program = ["-m", "paddle_seqpar", "train"]
        if clocked:
            program = [*self._launcher, HERE / "timed_train.py"]
        flags = [word for key, value in overrides.items() for word in (f"--{key}", value)]
        self._last_line([sys.executable, *program, source, *flags], {"OMP_NUM_THREADS": str(threads)})
        lines = [json.loads(line) for line in (self.last_run / "metrics.jsonl").read_text().splitlines()]
        step = Step(min(line["step_seconds"] for line in lines), lines[-1]["peak_memory_bytes"])
        self._steps.setdefault(name, step)
        return step

    def peer_train(self, length: int, recipe: str, tuned_for: str = "speed") -> Step:
        if (length, recipe, tuned_for) not in self._steps:
            fields = json.dumps(yaml.safe_load(CONFIG.read_text())["model"])
            torchrun = [self.peer_python, "-m", "torch.distributed.run", "--nproc_per_node", self.ranks]
            meeting = ["--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
            line = self._last_line(
                [*torchrun, *meeting, HERE / "deepspeed_step.py", self.device, length, recipe, fields],
                PEER_ALLOCATORS[tuned_for],
            )
            self._steps[length, recipe, tuned_for] = Step(**json.loads(line))
        return self._steps[length, recipe, tuned_for]

    def torch_train(self, source: Path, dtype: str, **fields: str) -> Step:
        config = yaml.safe_load(source.read_text())
        arguments = self.device, config["max_steps"], config["max_seq_len"], dtype, json.dumps(config["model"] | fields)
        line = self._last_line([self.peer_python, HERE / "torch_step.py", *arguments], PEER_ALLOCATORS["speed"])
        return Step(**json.loads(line))

    def export(self, source: Path, folder: Path) -> None:
        """The weights of the last `train`."""
        options = "--output_dir", self.last_run, "--export_dir", folder
        self._last_line([sys.executable, "-m", "paddle_seqpar", "export", source, *options])

    def dpo(
        self, library: str, model: Path, pair: Path, recipe: str, variables: dict[str, str] | None = None
    ) -> tuple[float, int, float]:
        python = self.peer_python if library == "trl" else sys.executable
        command = [python, HERE / "dpo_step.py", library, self.device, model, pair, recipe]
        return json.loads(self._last_line(command, variables))

    def _write_text(self, length: int, document: int | None) -> Path:
        letters = np.random.default_rng(0).integers(ord("a"), ord("z"), 8 * length, np.uint8)
        if document is None:
            letters.tofile(path := self.folder / "document.txt")
            return path
        texts = letters[: 2 * length].reshape(-1, document)[:, 1:]  # each gets an end token
        path = self.folder / "documents.jsonl"
        path.write_text("".join(json.dumps({"text": text.tobytes().decode()}) + "\n" for text in texts))
        return path

    @property
    def _launcher(self) -> list[Any]:
        options = ["--nproc_per_node", self.ranks, "--host", "127.0.0.1", "--log_dir", self.folder / "launcher"]
        return ["-m", "paddle.distributed.launch", *options]

    def _overrides(self, length: int, keys: dict[str, Any]) -> dict[str, Any]:
        return {"max_seq_len": length, "sep_parallel_size": self.ranks, "bf16": bool(self.gpus), **keys}

    def _last_line(self, command: list[Any], variables: dict[str, str] | None = None) -> str:
        words, log = [str(word) for word in command], self.folder / "last.log"
        # DeepSpeed builds an extension with the ninja that lies beside its Python.
        path = os.pathsep.join([os.path.dirname(words[0]), os.environ["PATH"]])
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PATH": path} | (variables or {})
        with log.open("w") as errors:
            finished = subprocess.run(words, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True)
        if finished.returncode:
            output = "\n".join((finished.stdout + log.read_text()).splitlines()[-20:])
            raise SystemExit(f"{output}\nerror: this measurement failed: {' '.join(words)}")
        return finished.stdout.strip().rpartition("\n")[2]


def report(label: str, *cells: str) -> None:
    print(f"  {label:44}" + "".join(f"{cell:>22}" for cell in cells), flush=True)
