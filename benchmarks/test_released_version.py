"""Times this version beside an earlier one, each in its own process.

FASTCXR_RELEASED names a checkout of the earlier version, built with `python setup.py build_ext --inplace`.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from sample_data import DATA_DIRECTORY, requires_real_data

TOPIC = "Released version"
RELEASED_DIRECTORY = os.environ.get("FASTCXR_RELEASED")
PEER_NAME = "the released version"
_TRANSFORM_SERVER = """
import sys, fastcxr
transformer = getattr(fastcxr, sys.argv[1])(n_jobs=1)
for _ in sys.stdin:
    print(len(transformer.transform(sys.argv[2:])), flush=True)
"""

pytestmark = [requires_real_data, pytest.mark.skipif(not RELEASED_DIRECTORY, reason="FASTCXR_RELEASED is not set")]


def make_environment(is_released):
    environment = {name: value for name, value in os.environ.items() if name != "FASTCXR_NUM_THREADS"}
    return environment | {"PYTHONPATH": RELEASED_DIRECTORY} if is_released else environment


def run_command(is_released, *arguments):
    command = [sys.executable, "-P", "-m", "fastcxr", *map(str, arguments), "--overwrite"]
    subprocess.run(command, env=make_environment(is_released), check=True, capture_output=True)


@pytest.mark.parametrize("name", ["HOG", "AlignedFeatures"])
def test_transform_against_released(compare_timing, name):
    paths = sorted((DATA_DIRECTORY / "nih14" / "images").iterdir())[:200]

    def start_server(stack, is_released):
        command = [sys.executable, "-P", "-u", "-c", _TRANSFORM_SERVER, name, *paths]
        environment, pipe = make_environment(is_released), subprocess.PIPE
        server = stack.enter_context(subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, env=environment))

        def transform():
            server.stdin.write(b"\n")
            assert int(server.stdout.readline()) == len(paths)

        return transform

    with ExitStack() as stack:
        current, released = start_server(stack, False), start_server(stack, True)
        compare_timing(f"`{name}().transform`, 200 JPEGs of 256²", current, {PEER_NAME: released}, rounds=5)


@pytest.mark.parametrize("recipe", ["hog-dcv", "aligned"])
def test_predict_against_released(compare_timing, tmp_path, recipe):
    """The released version trains the model, on the images of one source."""
    manifest, model = DATA_DIRECTORY / "cxr" / "manifest.csv", tmp_path / "model"
    run_command(True, "train", manifest, "--where", "source == cohen", "--recipe", recipe, "-o", model)
    arguments = ["predict", model, manifest, "-o", tmp_path / "predictions.csv"]
    compare_timing(
        f"`predict` with `{recipe}`, 1,732 JPEGs, all cores",
        lambda: run_command(False, *arguments),
        {PEER_NAME: lambda: run_command(True, *arguments)},
        rounds=2,
    )
