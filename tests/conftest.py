import os
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before Paddle loads: ranks and tests share the cores
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # or a GPU's float32 matmuls may keep only 10 bits


@pytest.fixture(scope="session", autouse=True)
def _close_rank_pools():
    yield
    if ranks := sys.modules.get("tests.ranks"):  # tests that need no ranks do not pay for importing Paddle
        ranks.close_pools()


@pytest.fixture(scope="session", autouse=True)
def _private_data_cache(tmp_path_factory):
    os.environ["PADDLE_SEQPAR_CACHE"] = str(tmp_path_factory.mktemp("data-cache"))
