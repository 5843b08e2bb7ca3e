"""Builds the native CPU kernels, one library for each instruction set. All other settings are in setup.cfg."""

import copy
import os
import platform
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = "paddle_seqpar/kernels/native/csrc"
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
INSTRUCTION_SETS = {"generic": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mfma"]
    INSTRUCTION_SETS["avx512bf16"] = [*INSTRUCTION_SETS["avx512"], "-mavx512bw", "-mavx512bf16"]


class BuildLibraries(build_ext):
    """The libraries are loaded with ctypes, so they get names that Python does not take for modules."""

    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".kernels.so"

    def build_extensions(self):
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension):
        own = copy.copy(self)  # in one folder, the instruction sets would all write the same object file
        own.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(own, extension)


def library(name, source, flags=(), libraries=()):
    return Extension(
        f"paddle_seqpar.kernels.native.{name}",
        [source],
        depends=sorted(glob(f"{SOURCES}/*.h")),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=["-pthread"],
        libraries=list(libraries),
        optional=True,  # without a compiler, the portable kernel runs instead
    )


extensions = [library(name, f"{SOURCES}/library.cpp", flags) for name, flags in INSTRUCTION_SETS.items()]
if platform.libc_ver()[0] == "glibc" and platform.machine() in ("x86_64", "aarch64"):
    extensions.append(library("block_cache", "paddle_seqpar/compat/block_cache.cpp", libraries=["dl"]))

setup(cmdclass={"build_ext": BuildLibraries}, ext_modules=extensions)
