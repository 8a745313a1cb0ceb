"""Reads and writes saved.json, finds regressions against it, and generates the tables and chart of docs/speed.md.

Run this file to regenerate the tables and chart without running the benchmarks.
"""

import json
import platform
import re
from importlib import metadata
from pathlib import Path

import cv2
from cpuinfo import get_cpu_info
from isa_selection import ISA_NAMES

from fastcxr import kernels
from fastcxr._utils.plotting import create_panels, get_colour
from fastcxr.report.page import write_figure

SAVED_PATH = Path(__file__).with_name("saved.json")
DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
REGRESSION_THRESHOLD = 0.8  # fraction of the saved speedup; speedups depend less on the machine than times do
LIBRARIES = ("numpy", "scikit-learn", "scikit-image", "faiss-cpu", "mahotas", "pyradiomics", "pydicom", "timm", "torch")
UNRESTRICTED = "unrestricted"  # the key of a run without --level

# The benchmarks that docs/speed.md shows, by heading. A name without brackets matches all its cases. A leading
# asterisk also adds the row to the chart.
DOCUMENTED_TIMINGS = {
    "From files": [
        "*test_decoding::test_transform",
        "*test_decoding::test_extract",
        "*test_dcv_speed::test_evaluate_against_script",
        "test_decoding::test_read_nih",
        "test_decoding::test_read_dicom",
        "test_deep::test_cnn_transform_against_timm",
    ],
    "Kernels": [
        "*test_hog_and_resize::test_resize[1024]",
        "*test_hog_and_resize::test_hog[400-16]",
        "test_hog_and_resize::test_hog[400-8]",
        "test_hog_and_resize::test_hog[400-4]",
        "test_hog_and_resize::test_hog_skimage",
        "*test_texture_and_updates::test_lbp[400]",
        "*test_texture_and_updates::test_masked_radiomics",
        "test_texture_and_updates::test_radiomics[400]",
        "*test_bag_of_features::test_grid_surf",
        "*test_bag_of_features::test_assign_words[200-64]",
        "test_bag_of_features::test_integral_image",
        "test_lungs::test_find_lungs",
    ],
    "Learning": [
        "*test_bag_of_features::test_kmeans",
        "test_bag_of_features::test_evaluate",
        "*test_dcv_speed::test_dcv_fit",
        "test_dcv_speed::test_dcv_fit_against_scipy",
        "test_dcv_speed::test_dcv_ten_folds",
        "test_texture_and_updates::test_dcv_partial_fit",
        "test_tenfold_dataset::test_dcv_iterative_against_gram_solver",
    ],
}
DOCUMENTED_MEASUREMENTS = {  # measurements without a peer
    "All of ChestX-ray14": [
        "test_extraction::test_extract_nih_table[112120]",
        "test_all_of_nih::test_evaluate_against_syrk",
        "test_all_of_nih::test_evaluate_against_scikit_learn[tenth]",
        "test_all_of_nih::test_audit",
    ],
    "Approximations": [
        "test_tenfold_dataset::test_dcv_iterative_against_gram_solver",
        "test_texture_and_updates::test_dcv_partial_fit_drift_with_truncated_state",
    ],
}


def find_matching_keys(names, tests):
    return [test for name in names for test in tests if name.lstrip("*") in (test, test.split("[")[0])]


def is_shown(test):
    return any(find_matching_keys(names, [test]) for names in (DOCUMENTED_TIMINGS | DOCUMENTED_MEASUREMENTS).values())


def load_results():
    """Return saved.json: the machine, the timings by ISA and benchmark, and the measurements by benchmark."""
    return json.loads(SAVED_PATH.read_text("utf-8"))


def compute_speedup(row):
    return row["peer_seconds"] / row["seconds"]


def format_speedup(row):
    return f"{compute_speedup(row):.{(compute_speedup(row) < 20) + (compute_speedup(row) < 2)}f}×"


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def format_table(timings, tests):
    """Return the lines of a Markdown table with two columns per ISA in `timings`. The fastest peer can vary by ISA."""
    header = "".join(f" {ISA_NAMES.get(isa, 'Unrestricted')} | Ratio |" for isa in timings)
    lines = [f"| Work | Peer |{header}", "|---|---|" + "--:|--:|" * len(timings)]
    for test in tests:
        rows = [by_test.get(test) for by_test in timings.values()]
        if timed := [row for row in rows if row]:
            peers = " / ".join(dict.fromkeys(row["peer"] for row in timed))
            values = "".join(
                f" {format_duration(row['seconds'])} | {format_speedup(row)} |" if row else " | |" for row in rows
            )
            lines.append(f"| {timed[0]['work']} | {peers} |{values}")
    return lines


def find_regressions(isa, timings):
    saved = load_results()["timings"].get(isa, {})
    return [
        f"REGRESSION: {row['work']} fell from {format_speedup(saved[test])} to {format_speedup(row)}."
        for test, row in timings.items()
        if test in saved and compute_speedup(row) < REGRESSION_THRESHOLD * compute_speedup(saved[test])
    ]


def save_results(isa, timings, measurements):
    """Merge the `timings` and `measurements` of a run into saved.json. Results of another processor are discarded."""
    saved, cpu = load_results(), get_cpu_info()
    processor = f"{cpu['brand_raw']} (family {cpu['family']}, model {cpu['model']}), {kernels.default_threads()} cores"
    if saved["processor"] != processor:
        saved = {"processor": processor, "software": "", "timings": {}, "measurements": {}}
    # Reversed, so that the distribution that is first on the import path determines the version.
    installed = {distribution.name: distribution.version for distribution in reversed([*metadata.distributions()])}
    versions = {"Python": platform.python_version(), "OpenCV": cv2.__version__}
    versions |= {name: installed[name] for name in LIBRARIES if name in installed}
    saved["software"] = ", ".join(f"{name} {version}" for name, version in versions.items())
    saved["timings"].setdefault(isa, {}).update(timings)
    saved["measurements"] |= measurements
    SAVED_PATH.write_text(json.dumps(saved, indent=1, ensure_ascii=False) + "\n", "utf-8")


def write_docs():
    saved = load_results()
    timings = {isa: saved["timings"].get(isa, {}) for isa in ("avx2", UNRESTRICTED)}
    lines = [f"{saved['processor']}; {saved['software']}."]
    for heading, names in DOCUMENTED_TIMINGS.items():
        lines += [
            "",
            f"## {heading}",
            "",
            *format_table(timings, find_matching_keys(names, timings["avx2"] | timings[UNRESTRICTED])),
        ]
    for heading, names in DOCUMENTED_MEASUREMENTS.items():
        measurements = [
            f"- {line}"
            for test in find_matching_keys(names, saved["measurements"])
            for line in saved["measurements"][test]
        ]
        lines += ["", f"## {heading}", "", *measurements]
    page = DOCS_DIRECTORY / "speed.md"
    generated_section = re.compile(r"(?<=<!-- generated -->\n).*(?=\n\n<!-- end generated -->)", re.DOTALL)
    text = generated_section.sub(lambda match: "\n".join(lines), page.read_text("utf-8"))
    page.write_text(text, "utf-8")
    chart_names = [name for names in DOCUMENTED_TIMINGS.values() for name in names if name.startswith("*")]
    write_chart(
        [timings["avx2"][test] for test in find_matching_keys(chart_names, timings["avx2"])], saved["processor"]
    )


def write_chart(rows, processor):
    with create_panels(size=(9, 1 + 0.3 * len(rows))) as (figure, (axes,)):
        workloads = [row["work"].replace("`", "").removesuffix(", AVX2") for row in rows]
        bars = axes.barh(workloads, [compute_speedup(row) - 1 for row in rows], left=1, color=get_colour(0))
        labels = [f"{format_speedup(row)}  {row['peer'].replace('`', '')}" for row in rows]
        for label in axes.bar_label(bars, labels, padding=4):
            label.set_annotation_clip(False)
        axes.set(xscale="log", xlim=(1, 500), xlabel="Times as fast as the fastest peer")
        axes.set_xticks([1, 3, 10, 30, 100, 300], ["1", "3", "10", "30", "100", "300"], minor=False)
        axes.minorticks_off()
        axes.invert_yaxis()
        figure.suptitle(f"{processor}. Both sides held to AVX2, on one thread unless stated.", fontsize="medium")
    write_figure(figure, DOCS_DIRECTORY / "speed.png")


if __name__ == "__main__":
    write_docs()
