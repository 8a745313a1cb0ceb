"""Sphinx configuration. Build the site with `sphinx-build -W docs build/site`; it needs no network access."""

import sys
from pathlib import Path

import fastcxr

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))

project = "fastcxr"
release = fastcxr.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinx_gallery.gen_gallery",
    "sphinx_pages",
]
exclude_patterns = ["generated/gallery/index.rst", "generated/*.inc", "**/sg_execution_times.rst"]

# Directives use colon fences, so that backtick fences hold only code, which tests/docs/ runs.
myst_enable_extensions = ["colon_fence", "deflist"]
myst_heading_anchors = 4
smartquotes = False  # it would turn the two hyphens of an option into a dash

default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autosummary_generate = False
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False  # or the word "shape" in a type would link to an attribute
napoleon_use_rtype = False
suppress_warnings = ["ref.footnote"]  # docstrings list references that their text does not cite
toc_object_entries_show_parents = "hide"

sphinx_gallery_conf = {
    "examples_dirs": "../examples/gallery",
    "gallery_dirs": "generated/gallery",
    "backreferences_dir": "generated/gallery/backreferences",
    "abort_on_example_error": True,
    "download_all_examples": False,
    "min_reported_time": float("inf"),
    "write_computation_times": False,
    "show_signature": False,
}

html_theme = "furo"
html_title = f"fastcxr {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]
copybutton_exclude = ".linenos, .gp, .go"
