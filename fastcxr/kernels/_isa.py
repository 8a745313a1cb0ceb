"""Selection of the instruction set (ISA) whose build of the kernels runs."""

import os
from importlib import import_module
from importlib.util import find_spec

from fastcxr.exceptions import InputError
from fastcxr.kernels import _native

ISAS = ("scalar", "baseline", "avx2", "avx512")
_active_isa = ""


def available_isas() -> list[str]:
    """Return the instruction sets that were built and that this processor supports, lowest first.

    Returns
    -------
    sequence of str

    Examples
    --------
    >>> from fastcxr import kernels
    >>> kernels.available_isas()[0]
    'scalar'
    """
    return [isa for isa in ISAS if _native.cpu_supports(isa) and find_spec(f"fastcxr.kernels._{isa}")]


def active_isa() -> str:
    """Return the instruction set in use.

    Returns
    -------
    str

    Examples
    --------
    >>> from fastcxr import kernels
    >>> kernels.active_isa() in kernels.available_isas()
    True
    """
    return _active_isa


def use_isa(level: str) -> None:
    """Switch the whole process to another instruction set. Results differ between ISAs in the last bits.

    Parameters
    ----------
    level : str
        One of `available_isas()`.

    Examples
    --------
    >>> from fastcxr import kernels
    >>> kernels.use_isa(kernels.active_isa())
    """
    global _active_isa
    if level not in available_isas():
        raise InputError(
            f"instruction set {level!r} is not available on this processor or in this build. "
            f"Set FASTCXR_ISA to one of {', '.join(available_isas())}, or leave it unset."
        )
    _native.use_kernels(import_module(f"fastcxr.kernels._{level}").kernels)
    _active_isa = level


use_isa(os.environ.get("FASTCXR_ISA", "").strip().lower() or available_isas()[-1])
