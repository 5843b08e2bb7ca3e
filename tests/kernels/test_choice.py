"""The choice of attention kernel on a CPU."""

import logging

import paddle
import pytest

from paddle_seqpar import kernels
from paddle_seqpar.errors import UsageError
from paddle_seqpar.kernels import choice, native

pytestmark = pytest.mark.skipif(kernels.device_kind() != "cpu", reason="about a CPU")


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.delenv(choice.KERNEL_VARIABLE, raising=False)
    choice._log_once.cache_clear()


def chosen(dtype=paddle.float32, head_dim=64, **options):
    return kernels.attention_kernel(dtype, head_dim, **options).name


@pytest.mark.skipif(not native.available(), reason="the native kernel is not built")
def test_native_is_chosen_where_it_can_run_and_logged_once(caplog):
    with caplog.at_level(logging.INFO, "paddle_seqpar"):
        assert chosen() == chosen(paddle.bfloat16, bias=True, dropout=True) == "native"
    assert caplog.messages == ["Attention runs on the native kernel"]
    assert chosen(paddle.float64) == chosen(head_dim=300) == "portable"


@pytest.mark.parametrize(("exists", "cause"), [(False, "not built; install a C"), (True, "another version")])
def test_without_a_usable_library_there_is_one_warning_that_says_why(exists, cause, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(native, "available", lambda: False)
    monkeypatch.setattr(choice.library, "path_of", lambda name: tmp_path if exists else tmp_path / name)
    assert chosen() == chosen() == "portable"
    assert [(record.levelname, cause in record.message) for record in caplog.records] == [("WARNING", True)]
    with pytest.raises(UsageError, match=cause):
        chosen(name="native")


def test_the_argument_outranks_the_environment(monkeypatch):
    monkeypatch.setenv(choice.KERNEL_VARIABLE, " Portable")
    assert chosen() == chosen(name="auto") == "portable"
    with pytest.raises(UsageError, match=r"does not run on this device \(cpu\)"):
        chosen(name="CUDA")


def test_an_unknown_name_says_where_it_came_from(monkeypatch):
    with pytest.raises(UsageError, match="kernel is 'flash'; use auto, cuda, native, portable"):
        chosen(name="flash")
    monkeypatch.setenv(choice.KERNEL_VARIABLE, "fast")
    with pytest.raises(UsageError, match=f"{choice.KERNEL_VARIABLE} is 'fast'"):
        chosen()
