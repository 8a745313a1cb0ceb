"""Paths in the repository, so that no test depends on its own location."""

from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent
FORMATS_DIRECTORY = SUPPORT_DIRECTORY.parent / "formats"
REPOSITORY_ROOT = SUPPORT_DIRECTORY.parents[1]
