"""Builds of the C++ other than the installed one: other vector widths, sanitizers, and none at all."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_seqpar.kernels import library, native
from paddle_seqpar.kernels.native.recurrent import NativeRecurrentKernel

from ..pool import cpu_only
from .test_native_attention import check_random_blocks
from .test_recurrent import check_random_sizes

ROOT = Path(__file__).parents[2]
SOURCES = Path(native.__file__).with_name("csrc")
COMPILER = os.environ.get("CXX", "c++")
BLOCKINGS = {
    "avx512": ["-DLANES=16", "-DREGISTERS=32"],
    "avx2": ["-DLANES=8", "-DREGISTERS=16"],
    "avx512bf16": ["-march=native"],
    "aarch64": ["-DLANES=4", "-DREGISTERS=32"],
}
needs_compiler = pytest.mark.skipif(not (shutil.which(COMPILER) and native.available()), reason="no C++ compiler")


def compile_to(path, source, *flags):
    options = ["-std=c++17", "-pthread", "-Wno-psabi", f"-I{SOURCES}", *flags]
    subprocess.run([COMPILER, *options, str(source), "-o", str(path)], check=True)
    return path


def build_package(folder, **environment):
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", folder, "--build-temp", folder / "objects"]
    subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=True)
    return sorted(path.name for path in folder.rglob("*.so"))


@needs_compiler
@cpu_only("the native kernel reads host memory")
@pytest.mark.parametrize("blocking", ["avx512", pytest.param("aarch64", marks=pytest.mark.slow)])
def test_the_blocking_of_other_processors_is_exact(tmp_path, blocking):
    built = compile_to(tmp_path / "other.so", SOURCES / "library.cpp", "-O0", "-shared", "-fPIC", *BLOCKINGS[blocking])
    kernel = native.NativeKernel("generic")
    kernel.library = library.Library(built)
    check_random_blocks(kernel, 16)
    recurrent = NativeRecurrentKernel("generic")
    recurrent.library = kernel.library
    check_random_sizes(recurrent, 4)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizers", "blocking"),
    [
        ("address,undefined", "avx2"),
        ("address,undefined", "avx512"),
        ("address,undefined", "avx512bf16"),
        ("thread", "aarch64"),
    ],
)
def test_sanitizers_pass_on_ragged_sizes(tmp_path, sanitizers, blocking):
    if blocking == "avx512bf16" and blocking not in native.instruction_sets():
        pytest.skip("needs bfloat16 instructions")
    flags = ["-O1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", *BLOCKINGS[blocking]]
    program = compile_to(tmp_path / "ragged", Path(__file__).with_name("ragged_sizes.cpp"), *flags)
    result = subprocess.run([program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0 failures\n", "")


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86 machine code")
@pytest.mark.parametrize(("build", "too_wide"), [("generic", r"%[yz]mm"), ("avx2", r"%zmm")])
def test_no_build_holds_wider_instructions_than_its_name(build, too_wide):
    if not native.available():
        pytest.skip("the native kernel is not built")
    command = ["objdump", "-d", library.path_of(build)]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "%xmm" in code
    assert not re.search(too_wide, code)


def test_the_build_succeeds_without_a_compiler(tmp_path):
    missing = str(tmp_path / "no-compiler")
    assert build_package(tmp_path, CC=missing, CXX=missing) == []


@needs_compiler
@pytest.mark.slow
def test_the_build_makes_a_library_for_each_instruction_set(tmp_path):
    names = ["avx2", "avx512", "avx512bf16", "generic"] if platform.machine() == "x86_64" else ["generic"]
    assert set(build_package(tmp_path)) >= {f"{name}.kernels.so" for name in names}


@needs_compiler
def test_a_library_of_another_version_is_not_used(monkeypatch):
    monkeypatch.setattr(library, "INTERFACE_VERSION", -1)
    with pytest.warns(UserWarning, match="another version of the source; install paddle_seqpar again"):
        assert library._open.__wrapped__("generic") is None
