"""Public names import, documentation links resolve, and private modules are not imported."""

import re

import pytest
from repository_paths import REPOSITORY_ROOT

import fastcxr

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def test_public_names_have_docstrings():
    assert all(getattr(fastcxr, name).__doc__ for name in fastcxr.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_package_imports_no_private_kernel_or_sklearn_module():
    private_import = re.compile(r"(?:from|import) (?:fastcxr\.kernels|sklearn)[\w.]*(?:\._| import (?:\w+, )*_)")
    sources = [
        path
        for path in (REPOSITORY_ROOT / "fastcxr").rglob("*.py")
        if "kernels" not in path.relative_to(REPOSITORY_ROOT).parts
    ]
    assert [path.name for path in sources if private_import.search(path.read_text("utf-8"))] == []
