import os
import subprocess
import sys


def test_import_onnxruntime_disables_telemetry(tmp_path):
    """A stub module records the variable at import time, so that the real library never starts with telemetry."""
    (tmp_path / "onnxruntime.py").write_text("import os; print(os.environ['ORT_DISABLE_TELEMETRY'])")
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    program = "from fastcxr.features.networks.sessions import import_onnxruntime; import_onnxruntime()"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert output.strip() == "1"
