"""Measures the overhead that the estimators and the command line add to their kernels."""

import io
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image
from processes import run_python
from sample_data import load_benchmark_image, load_xray

import fastcxr
from fastcxr import kernels
from fastcxr.anatomy.cascade import load_cascade
from fastcxr.anatomy.finder import DEFAULT_WEIGHTS, warp_affine
from fastcxr.kernels.internal import make_source_image

TOPIC = "Interfaces"
BATCH_SIZES = {"HOG": 1000, "LBP": 1000, "Radiomics": 100, "BagOfFeatures": 100}


def make_image_stack(count):
    image = load_benchmark_image(513)
    return np.stack([np.roll(image, shift, 0) for shift in range(count)])


@pytest.mark.parametrize(("name", "count"), [(name, count) for name in BATCH_SIZES for count in (1, BATCH_SIZES[name])])
def test_image_transformer(compare_timing, name, count):
    stack, estimator = make_image_stack(count), getattr(fastcxr, name)().fit(make_image_stack(2))

    def run_kernels():
        for image in stack:
            resized = kernels.resize(image, 400, stretch=True)
            if name == "BagOfFeatures":
                kernels.assign_words(kernels.grid_surf(resized), estimator.words_)
            else:
                getattr(kernels, name.lower())(resized)

    workload = f"`{name}.transform`, {count:,} of 513²"
    compare_timing(workload, lambda: estimator.transform(stack), {"its kernels alone": run_kernels}, 5 + 200 // count)


def test_dcv_transform(compare_timing, features):
    dcv = fastcxr.DCV().fit(*features)
    peers = {"its kernel alone": lambda: kernels.project(features[0], dcv.components_)}
    compare_timing("`DCV.transform`, 1152 × 20,736", lambda: dcv.transform(features[0]), peers)


def test_codebook_predict(compare_timing):
    descriptors = kernels.grid_surf(load_benchmark_image(400))
    codebook = fastcxr.Codebook(200).fit(descriptors)
    peers = {"its kernel alone": lambda: kernels.assign_words(descriptors, codebook.cluster_centers_)}
    compare_timing("`Codebook.predict`, 10,000 × 64", lambda: codebook.predict(descriptors), peers)


@pytest.mark.parametrize(
    ("command", "name", "count"),
    [
        ("extract", "HOG", 1),
        *(("extract", name, 2000) for name in ("HOG", "LBP", "Radiomics")),
        ("predict", "HOG", 1),
        ("predict", "HOG", 2000),
    ],
)
def test_command(compare_timing, tmp_path, command, name, count):
    """The peer is a script that calls the estimator on the same files. Both start a process and use all cores."""
    directory, out = tmp_path / "in", tmp_path / "out"
    directory.mkdir()
    for index, image in enumerate(make_image_stack(count)):
        cv2.imwrite(str(directory / f"{index}.png"), image)
    if command == "extract":
        arguments, call = (directory, "--features", name.lower()), f"fastcxr.{name}().transform"
    else:
        fastcxr.save_model(fastcxr.make_recipe("hog-dcv").fit(make_image_stack(8), [0, 1] * 4), tmp_path / "model")
        arguments, call = (tmp_path / "model", directory), "fastcxr.load_model(sys.argv[2] + '/model').predict_proba"
    script = f"import sys, glob, numpy, fastcxr; numpy.save(sys.argv[2] + '/x', {call}(glob.glob(sys.argv[1] + '/*')))"
    compare_timing(
        f"`fastcxr {command}`, {name.lower()}, {count:,} PNG of 513², all cores",
        lambda: run_python("-m", "fastcxr", command, *arguments, "-o", out, "--overwrite"),
        {"a script on the estimator": lambda: run_python("-c", script, directory, tmp_path)},
        3,
    )


@pytest.fixture(scope="module", params=[1, 2000])
def image_paths(request, tmp_path_factory):
    """Small files, which maximise the relative overhead, in a directory "in" and in archives of that directory."""
    directory = tmp_path_factory.mktemp("images") / "in"
    directory.mkdir()
    files = [cv2.imencode(".jpg", load_xray(index, 256))[1].tobytes() for index in range(min(8, request.param))]
    paths = [directory / f"{row:04}.jpg" for row in range(request.param)]
    for row, path in enumerate(paths):
        path.write_bytes(files[row % len(files)])
    for archive_format in ("zip", "tar", "gztar"):
        shutil.make_archive(str(directory), archive_format, directory)
    return paths


@pytest.mark.parametrize("source", ["bytes", "file objects", "PIL images", "zip", "tar", "tar.gz"])
def test_transform_by_source_type(compare_timing, image_paths, source):
    hog, files = fastcxr.HOG(), [path.read_bytes() for path in image_paths]
    members = [f"{path.parent}.{source}/{path.name}" for path in image_paths]
    sources = {
        "bytes": lambda: files,
        "file objects": lambda: map(io.BytesIO, files),
        "PIL images": lambda: (Image.open(io.BytesIO(data)) for data in files),
    }.get(source, lambda: members)
    workload, peers = (
        f"`HOG.transform`, {len(image_paths):,} from {source}",
        {"from paths": lambda: hog.transform(image_paths)},
    )
    compare_timing(workload, lambda: hog.transform(sources()), peers, 1 + 50 // len(image_paths))


@pytest.mark.parametrize("name", ["find_lungs", "HOG(align='lungs')", "AlignedFeatures"])
def test_lung_alignment_overhead(compare_timing, image_paths, name):
    images, cascade = (
        [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in image_paths],
        load_cascade(DEFAULT_WEIGHTS),
    )
    affine = fastcxr.find_lungs(images[0]).affine
    function, peer, process_aligned = {
        "find_lungs": (lambda images: [*map(fastcxr.find_lungs, images)], "its kernels alone", len),
        "HOG(align='lungs')": (
            fastcxr.HOG(align="lungs").transform,
            "its kernels alone",
            lambda image: kernels.hog(warp_affine(image, affine, 400, stretch=True)),
        ),
        "AlignedFeatures": (
            fastcxr.AlignedFeatures().transform,
            "finding and aligning alone",
            lambda image: warp_affine(image, affine, 256, stretch=True),
        ),
    }[name]

    def run_kernels():
        for image in images:
            cascade.finder.locate([make_source_image(image)])
            process_aligned(image)

    compare_timing(
        f"`{name}`, {len(image_paths):,} of 256²",
        lambda: function(images),
        {peer: run_kernels},
        1 + 50 // len(image_paths),
    )


SCRIPTS = {  # the minimal equivalent of each command; `paths` and `out` are predefined
    "lungs": """
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
def save_mask(row):
    Image.fromarray(fastcxr.find_lungs(paths[row]).mask).save(f"{out}{row}.png", compress_level=1)
list(ThreadPoolExecutor(fastcxr.kernels.default_threads()).map(save_mask, range(len(paths))))
""",
    "manifest": "open(out, 'w').write(chr(10).join(fastcxr.load_dataset(sys.argv[1]).paths))",
    "predict": "fastcxr.load_model(sys.argv[3]).predict_proba(paths).tofile(out)",
}


@pytest.mark.parametrize("command", SCRIPTS)
def test_command_against_script(compare_timing, image_paths, tmp_path, command):
    directory, model = image_paths[0].parent, [tmp_path / "model"] if command == "predict" else []
    if model:
        stack = [load_xray(index, 256) for index in range(8)]
        fastcxr.save_model(fastcxr.make_recipe("aligned").fit(stack, [0, 1] * 4), *model)
    script = f"import sys, glob, fastcxr; paths, out = glob.glob(sys.argv[1] + '/*'), sys.argv[2]\n{SCRIPTS[command]}"
    compare_timing(
        f"`fastcxr {command}`{', aligned' * len(model)}, {len(image_paths):,} of 256², all cores",
        lambda: run_python("-m", "fastcxr", command, *model, directory, "-o", tmp_path / "out", "--overwrite"),
        {"a script on the library": lambda: run_python("-c", script, directory, tmp_path / "script_output", *model)},
        2,
    )


@pytest.mark.parametrize("archive_format", ["zip", "tar.gz"])
def test_extract_from_an_archive(compare_timing, image_paths, tmp_path, archive_format):
    def make_extract_call(source):
        return lambda: run_python("-m", "fastcxr", "extract", source, "-o", tmp_path / "out", "--overwrite")

    workload, directory = (
        f"`fastcxr extract`, {len(image_paths):,} of 256² in a .{archive_format}, all cores",
        image_paths[0].parent,
    )
    compare_timing(
        workload,
        make_extract_call(f"{directory}.{archive_format}"),
        {"from unpacked files": make_extract_call(directory)},
        2,
    )


def test_startup_time(record_measurement):
    def time_python(*arguments):
        return min(run_python(*arguments)[0] for _ in range(7))

    import_overhead = time_python("-c", "import fastcxr.kernels") - time_python("-c", "import numpy")
    help_seconds = time_python("-m", "fastcxr", "--help")
    record_measurement(
        f"`import fastcxr.kernels` takes {1e3 * import_overhead:.0f} ms more than NumPy, "
        f"and `fastcxr --help` {help_seconds:.2f} s."
    )
