"""Runs the `sh` and `python` blocks of documentation pages, and writes their output into the `output` blocks.

Usage: python scripts/update_doc_outputs.py [PAGE]...    (default: every page that has an output block)

Each page runs in a new directory that contains the phantoms of `fastcxr demo --keep phantoms`, up to its last output
block. A tutorial also gets the inputs of its test. An output block receives everything that the code block above it
printed.
"""

import contextlib
import io
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from click.testing import CliRunner

from fastcxr.cli import main

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
DISPLAY_COMMANDS = ("cut", "head", "ls")  # other programs, such as pip, are not run


def run_shell_block(code: str) -> str:
    """Return the standard output and standard error of the commands in `code`."""
    output = ""
    for line in code.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "fastcxr":
            result = CliRunner().invoke(main, arguments, prog_name="fastcxr", catch_exceptions=False)
            if result.exit_code:
                sys.exit(f"`{line}` exited with status {result.exit_code}:\n{result.output}")
            output += result.output
        elif program in DISPLAY_COMMANDS:
            output += subprocess.check_output(line, shell=True, text=True)
    return output


def run_python_block(code: str, namespace: dict[str, object]) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, namespace)
    return output.getvalue()


def update_outputs(text: str) -> str:
    """Run the page `text` in the working directory, and return it with new output blocks."""
    namespace: dict[str, object] = {"__name__": "example"}
    last_output_offset, output = text.rfind("```output\n"), ""

    def process_block(block: re.Match[str]) -> str:
        nonlocal output
        language, code = block.groups()
        if language == "output":
            lines = [line.rstrip() for line in output.strip("\n").splitlines()]
            return "\n".join(["```output", *lines, "```"])
        if language in ("sh", "python") and block.start() < last_output_offset:
            output = run_shell_block(code) if language == "sh" else run_python_block(code, namespace)
        return block[0]

    return CODE_BLOCK.sub(process_block, text)


def write_tutorial_inputs(page: Path) -> None:
    sys.path.append(str(REPOSITORY_ROOT / "tests" / "support"))
    import tutorial_inputs

    if page.name == "walk-nih.md":
        tutorial_inputs.write_nih_download()
    elif page.name == "walk-hospital.md":
        tutorial_inputs.write_hospital_exports()
    elif page.name == "walk-package.md":
        tutorial_inputs.install_example_package()
        sys.path.append(str(Path("site").resolve()))


def update_pages(pages: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        run_shell_block("fastcxr demo --keep phantoms")
        for page in pages:
            text = page.read_text("utf-8")
            if "```output\n" not in text:
                continue
            Path(page.stem).mkdir()
            if not re.search(r"^fastcxr demo --keep phantoms", text, re.MULTILINE):
                shutil.copytree("phantoms", Path(page.stem, "phantoms"))
            with contextlib.chdir(page.stem):
                write_tutorial_inputs(page)
                page.write_text(update_outputs(text), "utf-8")
            print(f"Updated {page.name}")


if __name__ == "__main__":
    all_pages = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
    update_pages([Path(argument).resolve() for argument in sys.argv[1:]] or all_pages)
