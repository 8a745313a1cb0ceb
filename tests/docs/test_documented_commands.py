"""Every command and Python example of the README and the manual runs. A new one is collected automatically."""

import re
import subprocess
import sys

import pytest
from documented_commands import (
    CODE_BLOCK,
    PAGES,
    parse_commands,
    parse_inline_commands,
    read_code_blocks,
    write_collection,
    write_dicom_export,
)
from onnx_networks import write_convolution_network

from fastcxr.cli import main

# test_walkthroughs.py runs the commands of these pages, on inputs with the layout of the real data.
WALKTHROUGHS = {"walk-hospital.md", "walk-nih.md", "walk-package.md"}
COMMANDS = {
    page: [*(parse_commands(page) if page.name not in WALKTHROUGHS else []), *parse_inline_commands(page)]
    for page in PAGES
}


def get_runner(arguments):
    """Return the name of the test group that runs the command `arguments`."""
    if arguments[0] == "demo":
        return "demo"
    if "--scheduler" in arguments:
        return "dask"
    return "deep" if re.search(r"\b(cnn|fusion|gayathri2021)\b(?<!late-fusion)", " ".join(arguments)) else "page"


def parametrize_commands(runner):
    commands = {
        " ".join(arguments): arguments
        for page in PAGES
        for arguments in COMMANDS[page]
        if get_runner(arguments) == runner
    }
    return pytest.mark.parametrize("arguments", commands.values(), ids=list(commands))


@pytest.fixture(scope="module")
def input_directory(study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "phantoms").symlink_to(study.parent, target_is_directory=True)
    write_collection(directory)
    write_dicom_export(directory)
    return directory


@pytest.fixture
def _working_directory(input_directory, tmp_path, monkeypatch):
    for path in input_directory.iterdir():
        (tmp_path / path.name).symlink_to(path, target_is_directory=path.is_dir())
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_parse_commands_finds_every_command(page):
    """Fails for a command that no test would run, such as one after a prompt or in an indented block."""
    text = CODE_BLOCK.sub(lambda block: "" if block[1] == "output" else block[0], page.read_text("utf-8"))
    without_spans = re.sub(r"`[^`]*`", "", CODE_BLOCK.sub(lambda block: block[2].replace("`", ""), text))
    invocations = re.findall(rf"\bfastcxr (?:{'|'.join(main.commands)})\b", without_spans)
    assert len(parse_commands(page)) == len(invocations)


@pytest.mark.slow
@pytest.mark.usefixtures("_working_directory")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, run):
    """Blocks marked `py` instead of `python` are illustrations, and are not run."""
    for arguments in COMMANDS[page]:
        if get_runner(arguments) == "page":
            run(*(argument.replace("$SLURM_ARRAY_TASK_ID", "0") for argument in arguments))
    program = "\n".join(read_code_blocks(page, "python"))
    if program and "phantom" in page.read_text("utf-8"):
        process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr


@pytest.mark.release  # test_cli.py runs the demo too
@parametrize_commands("demo")
def test_demo_command_runs(arguments, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "AUC" in run(*arguments).stdout


@pytest.mark.release
@pytest.mark.deep
@pytest.mark.usefixtures("_working_directory")
@parametrize_commands("deep")
def test_deep_command_runs(arguments, run):
    assert run(*arguments).stdout


@pytest.mark.deep
@pytest.mark.usefixtures("_working_directory")
@parametrize_commands("deep")
def test_deep_command_runs_with_generated_network(arguments, run, tmp_path):
    setting = f"backbones={write_convolution_network(tmp_path / 'network.onnx')}"
    arguments = [setting if argument.startswith("backbones=") else argument for argument in arguments]
    if setting not in arguments:
        arguments += ["--set", setting]
    if "cnn-sae" in arguments:
        arguments += ["--set", "n_hidden=8", "--folds", 3]
    assert run(*arguments).stdout


@pytest.mark.usefixtures("_working_directory")
@parametrize_commands("dask")
@pytest.mark.extras
def test_dask_command_runs(arguments, run):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
    address_index = arguments.index("--scheduler") + 1
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        assert run(*arguments[:address_index], cluster.scheduler_address, *arguments[address_index + 1 :]).stdout
