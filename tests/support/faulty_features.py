"""Features with injectable faults. Every worker process imports this module, so it has few imports."""

import os
import re

import psutil

import fastcxr


class FaultyFeature(fastcxr.Feature):
    """Fails on all-zero images, or on all images if `always`, while the file `switch` exists."""

    switch: str = ""
    fault: str = "crash"
    always: bool = False

    def feature_names(self):
        return ["mean"]

    def describe(self, image):
        if os.path.exists(self.switch) and (self.always or not image.any()):
            if self.fault == "hang":
                re.fullmatch("(a+)+b", "a" * 100)  # holds the GIL, as a native decoder may
            if self.fault == "crash":
                psutil.Process().kill()
            cuda_error_type = type("CUDARuntimeError", (RuntimeError,), {})
            raise {"bug": KeyError, "cuda": cuda_error_type, "disk": OSError}[self.fault]("the fault")
        return [image.mean()]
