"""Restricts fastcxr and its peers to one instruction set (ISA)."""

import os
from importlib.util import find_spec

import cv2
import scipy.linalg  # noqa: F401
from numpy.lib.introspect import opt_func_info
from threadpoolctl import threadpool_info

from fastcxr import kernels

ISA_NAMES = {"baseline": "SSE", "avx2": "AVX2", "avx512": "AVX-512"}

# The value of each environment variable for each ISA in ISA_NAMES. An empty value unsets it.
ISA_VARIABLES = {
    "FASTCXR_ISA": ("baseline", "avx2", "avx512"),
    "OPENCV_CPU_DISABLE": ("AVX,FP16,AVX2,AVX512-SKX", "AVX512-SKX", ""),
    "OPENCV_IPP": ("sse42", "avx2", ""),
    "NPY_DISABLE_CPU_FEATURES": ("X86_V3 X86_V4 AVX512_ICL AVX512_SPR", "X86_V4 AVX512_ICL AVX512_SPR", ""),
    "OPENBLAS_CORETYPE": ("Nehalem", "Haswell", "SkylakeX"),
    "FAISS_SIMD_LEVEL": ("NONE", "AVX2", ""),
}


def build_environment(isa):
    variables = os.environ | {name: values[list(ISA_NAMES).index(isa)] for name, values in ISA_VARIABLES.items()}
    return {name: value for name, value in variables.items() if value or name not in ISA_VARIABLES}


def get_active_isas():
    """Return the ISA that each library uses. scikit-learn's matrix products use SciPy's OpenBLAS."""
    reports = {
        "fastcxr": kernels.active_isa(),
        "OpenCV": " ".join(name for name in cv2.getCPUFeaturesLine().split() if not name.endswith("?")),
        "NumPy": " ".join(loop["current"] for loops in opt_func_info().values() for loop in loops.values()),
    }
    if cv2.ipp.useIPP():
        reports["OpenCV's IPP"] = cv2.ipp.getIppVersion()
    if find_spec("faiss"):
        import faiss

        reports["faiss"] = faiss.SIMDConfig.get_level_name()
    reports |= {info["filepath"]: info["architecture"] for info in threadpool_info() if "architecture" in info}
    return {library: _parse_isa(report.lower()) for library, report in reports.items()}


def _parse_isa(report):
    if any(keyword in report for keyword in ("avx512", "avx-512", "x86_v4", "skylakex")):
        return "avx512"
    return "avx2" if any(keyword in report for keyword in ("avx2", "x86_v3", "haswell")) else "baseline"
