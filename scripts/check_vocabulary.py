"""Rejects the commonest non-standard words in identifiers. Usage: python scripts/check_vocabulary.py [PATH]..."""

import ast
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# Rejected in any part of an identifier, with the standard term.
REJECTED_WORDS = {
    "aim": "target",
    "blame": "attribute",
    "blaming": "translate",
    "clutter": "ignored",
    "damage": "corruption",
    "damaged": "corrupt",
    "deal": "assign",
    "donor": "source",
    "doubt": "ambiguity",
    "film": "image",
    "folder": "directory",
    "judge": "assess",
    "mend": "repair",
    "ours": "the actual noun",
    "picture": "image",
    "place": "index or offset",
    "pupil": "clone",
    "refuse": "reject",
    "refused": "rejected",
    "remedy": "hint",
    "stranger": "unknown",
    "stray": "outlier",
    "theirs": "the actual noun",
    "truth": "y_true",
    "twin": "clone",
    "wanted": "expected",
}
# Rejected as a whole identifier, where they say nothing.
REJECTED_NAMES = {"called", "found", "given", "gone", "least", "most", "own", "some"}
# Released names that several files use. Elsewhere, this comment exempts the names on its line.
ALLOWED_NAMES = {"max_films"}
EXEMPTION = "# released name"
REJECTED_FUNCTION_SUFFIXES = ("_of", "_for")


def find_definitions(tree: ast.AST) -> Iterator[tuple[int, str, bool]]:
    """Yield the line number and name of each definition, and whether it is a function."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name):
                yield node.lineno, name, True
            case ast.ClassDef(name=name) | ast.arg(arg=name):
                yield node.lineno, name, False
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                yield node.lineno, name, False


def find_violation(name: str, is_function: bool) -> str | None:
    if name in ALLOWED_NAMES:
        return None
    if name.strip("_").lower() in REJECTED_NAMES:
        return "name the value"
    if is_function and name.endswith(REJECTED_FUNCTION_SUFFIXES):
        return "use a verb and a noun"
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.replace("in_place", "")):
        singular = word.lower() if word.lower() in REJECTED_WORDS else word.lower().removesuffix("s")
        if singular in REJECTED_WORDS:
            return f"replace {word!r} by {REJECTED_WORDS[singular]}"
    return None


def main() -> int:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *sys.argv[1:]]
    paths = map(Path, subprocess.check_output(command, text=True).splitlines())
    violation_count = 0
    for path in paths:
        if path.suffix not in (".py", ".pyi") or not path.exists():
            continue
        source = path.read_text("utf-8")
        lines = source.split("\n")
        for line_number, name, is_function in find_definitions(ast.parse(source)):
            if (violation := find_violation(name, is_function)) and EXEMPTION not in lines[line_number - 1]:
                print(f"{path}:{line_number}: {name}: {violation}")
                violation_count += 1
    return 1 if violation_count else 0


if __name__ == "__main__":
    sys.exit(main())
