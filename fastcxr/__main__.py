"""The entry point of the `fastcxr` command."""

import io
import sys

from fastcxr import cli
from fastcxr._utils.garbage_collection import defer_full_collections


def main() -> None:
    # On Windows a pipe or file has the system's code page, which cannot encode most Unicode file names.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with defer_full_collections():
        cli.main()


if __name__ == "__main__":
    main()
