"""Compiles the kernels once per instruction set (ISA), and the dispatch module that selects one at run time."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PLATFORM = sysconfig.get_platform()
WINDOWS = PLATFORM.startswith("win")

# No fast-math: NaN and infinity must survive, and sums must keep their order.
COMMON_FLAGS = ["-O3", "-g0", "-fwrapv", "-fno-math-errno", "-ffp-contract=fast", "-Wno-unused"]
# On Windows, GCC spills AVX registers with aligned moves to a stack that it does not align (its bug 54412).
MINGW_FLAGS = ["-DMS_WIN64", "-DNDEBUG", "-Wa,-muse-unaligned-vector-move"]

# Register tiles are inline functions with constant sizes, which only become registers once inlined.
FORCE_INLINE = ("CYTHON_INLINE", "inline __attribute__((always_inline))")

# BMI2 shifts by a variable count in one operation, which inflating does for every symbol.
COMMON_AVX_FLAGS = ["-mfma", "-mbmi2"]

# ISA: (floats per vector, compiler flags)
ISAS = {"scalar": (1, []), "baseline": (4, [])}
if PLATFORM.endswith(("x86_64", "amd64")):
    ISAS["avx2"] = (8, ["-mavx2", *COMMON_AVX_FLAGS])
    ISAS["avx512"] = (16, ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", *COMMON_AVX_FLAGS])


def is_clang_cl(compiler):
    return compiler.endswith("clang-cl.exe")


def format_compiler_flags(compiler, flags):
    if compiler == "msvc":
        return []
    if is_clang_cl(compiler):
        return [f"/clang:{flag}" for flag in [*COMMON_FLAGS, *flags]]
    return [*COMMON_FLAGS, *(MINGW_FLAGS if WINDOWS else []), *flags]


def can_build_all_isas(compiler):
    """Probe `compiler`, which may be outdated, target Cygwin or 32 bits, or lack the system headers."""
    lanes, flags = max(ISAS.values())
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy("csrc/simd.h", directory)
        Path(directory, "probe.c").write_text('#include "simd.h"\nint is_64_bit_windows = _WIN64;\n')
        command = [compiler, "-c", "probe.c", f"-DLANES={lanes}", *format_compiler_flags(compiler, flags)]
        return subprocess.run(command, cwd=directory, capture_output=True).returncode == 0


def find_windows_compiler():
    """Return GCC or clang-cl, if one works. MSVC has no vector types, so it builds the scalar ISA only."""
    patterns = ["LLVM/bin", "Microsoft Visual Studio/*/*/VC/Tools/Llvm/x64/bin"]
    installed = [path for pattern in patterns for path in glob(f"C:/Program Files*/{pattern}/clang-cl.exe")]
    candidates = filter(None, [shutil.which("gcc.exe"), shutil.which("clang-cl.exe"), *installed])
    return next(filter(can_build_all_isas, candidates), "msvc") if PLATFORM == "win-amd64" else "msvc"


COMPILER = find_windows_compiler() if WINDOWS else "cc"
MINGW = COMPILER.endswith("gcc.exe")
if COMPILER == "msvc":
    ISAS = {"scalar": ISAS["scalar"]}


class BuildWithSelectedCompiler(build_ext):
    def finalize_options(self):
        self.compiler = "mingw32" if MINGW else self.compiler
        super().finalize_options()

    def build_extensions(self):
        if is_clang_cl(COMPILER):  # with MSVC's options, libraries and linker
            self.compiler.initialize()
            self.compiler.cc = COMPILER
        super().build_extensions()


def make_extension(name, source, lanes=1, flags=()):
    return Extension(
        f"fastcxr.kernels.{name}",
        [source],
        include_dirs=["csrc"],
        define_macros=[("LANES", str(lanes)), *([FORCE_INLINE] if lanes > 1 else [])],
        extra_compile_args=format_compiler_flags(COMPILER, flags),
        extra_link_args=["-static"] if MINGW else [],  # Python does not look for GCC's own DLLs on the path
        depends=sorted(glob("csrc/*.h")),
    )


extensions = [make_extension("_native", "csrc/native.pyx"), make_extension("capi", "csrc/capi.pyx")]
extensions += [make_extension(f"_{isa}", f"csrc/isa/{isa}.pyx", *spec) for isa, spec in ISAS.items()]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=["csrc", "."],
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "initializedcheck": False,
            "auto_pickle": False,
        },
    ),
    cmdclass={"build_ext": BuildWithSelectedCompiler},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
