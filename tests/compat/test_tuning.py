"""`tune_process`, in a process of its own, since it cannot be undone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_seqpar.kernels import library, tuning

from ..pool import cpu_only

pytestmark = cpu_only("a GPU rank is not tuned")
MEGABYTE = 2**20
PROGRAM = """
import json, random, resource
from concurrent.futures import ThreadPoolExecutor
import paddle
from paddle_seqpar import kernels

def tensor(megabytes, value=1.0):
    return paddle.full([int(megabytes * 2**18)], value, "float32")

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()

def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

def churn(seed):
    '''Whether every tensor kept its own values, and the most that was resident. At most 5 of 4 MB are alive.'''
    rng, alive, intact, most = random.Random(seed), {}, True, 0
    for number in range(150):
        alive[number] = tensor(rng.uniform(0.1, 4), seed * 1000.0 + number)
        most = max(most, resident())
        if len(alive) == 5:
            gone = rng.choice(list(alive))
            intact &= bool((alive.pop(gone)[::997] == seed * 1000.0 + gone).all())
    return intact, most

older = tensor(1)
kernels.tune_process()
kernels.tune_process()
del older
start = resident()
with ThreadPoolExecutor(2) as threads:
    intact, most = zip(*threads.map(churn, [1, 2]))
tensor(40)
before = faults()
for _ in range(5):
    tensor(40)
repeated = faults() - before
for megabytes in (200, 150, 90):
    tensor(megabytes)
print(json.dumps({"intact": all(intact), "growth": max(most) - start, "faults": repeated, "kept": resident() - start}))
"""


@pytest.mark.skipif(not library.path_of("block_cache").exists(), reason="the block cache is not built")
def test_tensor_memory_is_reused_within_its_bounds():
    environment = os.environ | {"PADDLE_SEQPAR_KERNEL": "auto", "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, cwd=root)
    result = json.loads(output.splitlines()[-1])
    assert result["intact"]
    assert result["growth"] < (2 * 5 * 4 + 16 + 16) * MEGABYTE  # in use, idle, and the rest of the process
    assert result["faults"] < 500  # fresh pages would take 51,200
    assert result["kept"] < (200 + 16 + 16) * MEGABYTE  # the peak in use, and not the sum of the sizes


@pytest.mark.parametrize(
    ("vendor", "flags", "given", "expected"),
    [
        ("AuthenticAMD", "sse2 fma avx2", None, "5"),
        ("AuthenticAMD", "sse2 fma avx2", "4", "4"),
        ("AuthenticAMD", "sse2 fma avx", None, None),
        ("GenuineIntel", "sse2 fma avx2 avx512f", None, None),
    ],
)
def test_mkl_is_steered_only_on_amd_with_avx2(monkeypatch, tmp_path, vendor, flags, given, expected):
    (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n\n")
    monkeypatch.setattr(tuning, "Path", lambda _: tmp_path / "cpuinfo")
    environment = {"PADDLE_SEQPAR_KERNEL": "portable"} | ({"MKL_DEBUG_CPU_TYPE": given} if given else {})
    monkeypatch.setattr(os, "environ", environment)
    tuning.tune_process()
    assert environment.get("MKL_DEBUG_CPU_TYPE") == expected
