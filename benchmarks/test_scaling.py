"""Measures the rate of each interface on 1 to all cores, and the fraction of the time that holds the GIL.

The inverse of that fraction bounds the speed-up on any number of threads, so it predicts scaling on a small machine.
The work per core is constant. Without real data, the files are generated phantoms.
"""

import itertools
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import opencv_script
import pytest
from processes import run_python
from sample_data import DATA_DIRECTORY, load_xray, load_xray_stack

import fastcxr
from fastcxr import kernels

TOPIC = "Scaling"
CORE_COUNT = kernels.default_threads()
THREAD_COUNTS = sorted({CORE_COUNT, *(2**power for power in range(CORE_COUNT.bit_length()))})
FORMAT_NAMES = {"png": "PNGs of 1024²", "jpg": "JPEGs of 256²"}
IMAGES_PER_THREAD = {"png": 100, "jpg": 400}
_GENERATED_FILE_COUNT = 16
_PROFILED_SECONDS = 4
_PROFILED_PROGRAM = """
import sys, time, fastcxr
transformer, paths = getattr(fastcxr, sys.argv[1])(n_jobs=1), sys.argv[3:]
transformer.transform(paths[:8])
def run_profiled():
    deadline = time.monotonic() + float(sys.argv[2])
    while time.monotonic() < deadline:
        transformer.transform(paths)
run_profiled()
"""


@pytest.fixture(scope="module")
def paths_by_format(tmp_path_factory):
    if DATA_DIRECTORY:
        directories = {"png": DATA_DIRECTORY / "originals" / "nih", "jpg": DATA_DIRECTORY / "nih14" / "images"}
        return {suffix: sorted(directory.iterdir())[:400] for suffix, directory in directories.items()}
    directory, rng = tmp_path_factory.mktemp("phantoms"), np.random.default_rng(0)
    for index, (suffix, size) in itertools.product(range(_GENERATED_FILE_COUNT), [("png", 1024), ("jpg", 256)]):
        noise = rng.integers(3, size=(size, size), dtype=np.uint8)  # so that the files compress like radiographs
        cv2.imwrite(str(directory / f"{index}.{suffix}"), cv2.add(load_xray(index, size), noise))
    return {suffix: sorted(directory.glob(f"*.{suffix}")) for suffix in FORMAT_NAMES}


@pytest.fixture
def measure_scaling(record_measurement):
    """Record the best rate of `prepare_call(item_count, thread_count)()` for each thread count."""

    def measure_scaling(workload, prepare_call, items_per_thread, rounds=3):
        rates = {}
        for thread_count in THREAD_COUNTS:
            call, durations = prepare_call(items_per_thread * thread_count, thread_count), []
            for _ in range(rounds):
                start = time.perf_counter()
                call()
                durations.append(time.perf_counter() - start)
            rates[thread_count] = items_per_thread * thread_count / min(durations)
        rate_list = ", ".join(f"{rate:,.0f} on {thread_count}" for thread_count, rate in rates.items())
        record_measurement(f"{workload}, images a second by cores: {rate_list} ({rates[CORE_COUNT] / rates[1]:.1f}×).")

    return measure_scaling


def repeat_paths(paths, count):
    return [str(path) for path in itertools.islice(itertools.cycle(paths), count)]


@pytest.mark.parametrize("name", ["hog", "lbp", "resize"])
def test_kernel_scaling(measure_scaling, name):
    images, arguments = load_xray_stack(16), [160] if name == "resize" else []

    def prepare_call(count, thread_count):
        stack = np.resize(images, (count, *images.shape[1:]))
        out = getattr(kernels, name)(stack, *arguments)
        return lambda: getattr(kernels, name)(stack, *arguments, out=out, n_threads=thread_count)

    measure_scaling(f"`kernels.{name}`, 400²", prepare_call, 128)


@pytest.mark.parametrize("suffix", FORMAT_NAMES)
@pytest.mark.parametrize("name", ["HOG", "AlignedFeatures", "LBP", "Radiomics"])
def test_estimator_scaling(measure_scaling, paths_by_format, name, suffix):
    def prepare_call(count, thread_count):
        paths, transformer = repeat_paths(paths_by_format[suffix], count), getattr(fastcxr, name)(n_jobs=thread_count)
        return lambda: transformer.transform(paths)

    measure_scaling(f"`{name}().transform`, {FORMAT_NAMES[suffix]}", prepare_call, IMAGES_PER_THREAD[suffix])


@pytest.mark.skipif(not hasattr(cv2, "HOGDescriptor"), reason="this OpenCV has no HoG")
@pytest.mark.parametrize("suffix", FORMAT_NAMES)
def test_peer_scaling(measure_scaling, paths_by_format, suffix):
    def prepare_call(count, thread_count):
        paths = repeat_paths(paths_by_format[suffix], count)
        out = np.empty((count, opencv_script.N_FEATURES), np.float32)
        return lambda: opencv_script.extract_features(paths, out, thread_count)

    measure_scaling(f"The threaded OpenCV script, {FORMAT_NAMES[suffix]}", prepare_call, IMAGES_PER_THREAD[suffix], 2)


@pytest.mark.parametrize(("command", "suffix"), [("extract", "png"), ("predict", "png"), ("predict", "jpg")])
def test_command_scaling(measure_scaling, paths_by_format, tmp_path, command, suffix):
    """Includes start-up, which is serial."""
    arguments = []
    if command == "predict":
        manifest = fastcxr.write_phantom_study(tmp_path / "study", patients=12, size=128)
        fastcxr.save_model(fastcxr.train(manifest, "aligned", positive="opacity"), tmp_path / "model")
        arguments.append(tmp_path / "model")
    output = tmp_path / ("store" if command == "extract" else "predictions.csv")

    def prepare_call(count, thread_count):
        (directory := tmp_path / str(count)).mkdir()
        for row, path in enumerate(repeat_paths(paths_by_format[suffix], count)):
            (directory / f"{row:06}.{suffix}").symlink_to(path)
        options = ["-o", output, "--overwrite", "-j", thread_count]
        return lambda: run_python("-m", "fastcxr", command, *arguments, directory, *options)

    measure_scaling(f"`{command}`, {FORMAT_NAMES[suffix]}", prepare_call, 5 * IMAGES_PER_THREAD[suffix], rounds=1)
    shutil.rmtree(tmp_path)


def count_profile_samples(output, option, arguments):
    """Return the number of samples within `run_profiled` that py-spy takes with `option`."""
    command = ["py-spy", "record", option, "--rate", "500", "--format", "raw", "--output", output, "--"]
    subprocess.run([*command, sys.executable, "-c", _PROFILED_PROGRAM, *arguments], capture_output=True)
    if not Path(output).exists():
        pytest.skip("py-spy cannot profile this interpreter")
    return sum(int(line.rpartition(" ")[2]) for line in output.read_text().splitlines() if "run_profiled" in line)


@pytest.mark.skipif(not shutil.which("py-spy"), reason="requires py-spy")
@pytest.mark.parametrize("suffix", FORMAT_NAMES)
@pytest.mark.parametrize("name", ["HOG", "AlignedFeatures"])
def test_gil_fraction(record_measurement, paths_by_format, tmp_path, name, suffix):
    arguments = [name, str(_PROFILED_SECONDS), *repeat_paths(paths_by_format[suffix], IMAGES_PER_THREAD[suffix] // 4)]
    gil_count, total_count = (
        count_profile_samples(tmp_path / option, option, arguments) for option in ("--gil", "--idle")
    )
    record_measurement(
        f"`{name}().transform` of {FORMAT_NAMES[suffix]} holds the GIL for {gil_count / total_count:.3f} of its time "
        f"({gil_count:,} of {total_count:,} samples)."
    )
