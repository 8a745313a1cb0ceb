"""The commands info and demo."""

import os
import platform
import re
import tempfile
from contextlib import nullcontext
from importlib import metadata

import click

from fastcxr import __version__
from fastcxr.cli.console import echo, echo_wrapped
from fastcxr.cli.evaluation import print_evaluation
from fastcxr.exceptions import ParameterError

_SCALAR_BUILD_WARNING = (
    "compiled without vector instructions, so the kernels are several times slower. MSVC has no vector "
    "types. Put 64-bit GCC (MinGW-w64) or clang-cl on the PATH, delete the directory build, and reinstall."
)


@click.command()
@click.argument("path", metavar="[MODEL | STORE]", required=False)
def info(path: str | None) -> None:
    """Summarise a model or store. Without a path, print the version, ISA, thread count, networks and extras."""
    from fastcxr import kernels

    if path is not None:
        from fastcxr.report.file_summary import summarize_model_file, summarize_store

        summary = summarize_store(path) if os.path.isdir(path) else summarize_model_file(path)
        for name, text in summary.items():
            echo_wrapped(text, f"{name + ':':<14}")
        return
    echo(f"fastcxr {__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    echo(f"ISA:      {kernels.active_isa()} (available: {', '.join(kernels.available_isas())}; set FASTCXR_ISA)")
    if kernels.available_isas() == ["scalar"]:
        echo_wrapped(_SCALAR_BUILD_WARNING, f"{'Build:':<10}")
    echo(f"Threads:  {kernels.default_threads()} (set FASTCXR_NUM_THREADS)")
    echo(f"Networks: {_format_packaged_networks()}")
    echo(f"Extras:   {', '.join(_format_extras())}")
    versions = [f"{name} {_get_installed_version(name)}" for name in ("numpy", "scipy", "scikit-learn", "pydicom")]
    echo(f"Using:    {', '.join(versions)}")


def _format_packaged_networks() -> str:
    """Return the names of the packaged networks, and the library that runs them on the CPU."""
    from fastcxr.features.networks.packaged import list_network_names
    from fastcxr.features.networks.sessions import import_onnxruntime

    try:
        runner = f"ONNX Runtime {import_onnxruntime().__version__}"
    except ImportError:
        runner = "NumPy (slower; ONNX Runtime cannot be imported)"
    return f"{', '.join(list_network_names())}, on {runner}"


def _format_extras() -> list[str]:
    """Return the name of each extra, and whether all of its packages are installed."""
    if not _get_installed_version("fastcxr"):
        return ["unknown, because fastcxr is imported from a source directory"]
    requirements = metadata.requires("fastcxr") or []
    descriptions = []
    for extra in metadata.metadata("fastcxr").get_all("Provides-Extra", []):
        extra_requirements = [requirement for requirement in requirements if f'extra == "{extra}"' in requirement]
        package_names = [re.split(r"[^\w.-]", requirement)[0] for requirement in extra_requirements]
        is_installed = all(map(_get_installed_version, package_names))
        descriptions.append(f"{extra} ({'installed' if is_installed else 'not installed'})")
    return descriptions


def _get_installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@click.command()
@click.option(
    "--keep", metavar="DIRECTORY", help="Keep the phantoms and their manifest in this new or empty directory."
)
def demo(keep: str | None) -> None:
    """Evaluate the default recipe on synthetic chest phantoms. Needs no download."""
    from fastcxr.phantoms import write_phantom_study
    from fastcxr.workflows.evaluate import evaluate

    if keep and os.path.exists(keep) and os.listdir(keep):
        raise ParameterError(f"--keep {keep} is not empty. Choose a new or empty directory.")
    echo("These images are SYNTHETIC phantoms, with and without drawn opacities. The score says nothing about disease.")
    with nullcontext(keep) if keep else tempfile.TemporaryDirectory() as directory:
        # Bright opacities would let the thumbnail baseline match the model, and patient 77 has near-duplicate images.
        manifest = write_phantom_study(directory, patients=76, textured=True)
        print_evaluation(evaluate(manifest, positive="opacity"))
    echo(f"\nTo evaluate the images that a CSV file lists:  fastcxr evaluate {manifest if keep else 'MANIFEST.csv'}")
