"""Creates single-threaded ONNX Runtime sessions. ONNX Runtime is imported on first use."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.exceptions import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnxruntime import InferenceSession

_load_lock = threading.Lock()


def get_load_lock() -> threading.Lock:
    """Return the lock that prevents several threads from loading the same network."""
    return _load_lock


def _reset_load_lock() -> None:
    global _load_lock
    _load_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_load_lock)  # a thread that holds the lock does not survive a fork


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime without its telemetry, which by default reports each session to Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def create_session(
    path: Path, graph: bytes | None = None, initializers: Mapping[str, NDArray[np.float32]] | None = None
) -> InferenceSession:
    """Return a session for the ONNX file `path`, or for the serialised `graph` that was read from `path`.

    `initializers` supplies the external tensors of `graph`. ONNX Runtime may refer to these arrays, so they must
    outlive the session.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # BatchExtractor parallelises over images
    options.log_severity_level = 3
    if initializers:
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in initializers.values()]
        options.add_external_initializers(list(initializers), values)
    try:
        return onnxruntime.InferenceSession(graph or str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise InputError(f"ONNX Runtime cannot load {path} ({error}). Replace or delete the file.") from error
