"""Every example of docs/switching.md runs, and fastcxr matches the other library within the documented tolerance."""

import re

import pytest
from numpy.testing import assert_allclose
from repository_paths import REPOSITORY_ROOT
from sample_data import create_opencv_hog, load_xray

PAGE = (REPOSITORY_ROOT / "docs" / "switching.md").read_text("utf-8")
TOLERANCES = {"scikit-image": {"atol": 1e-5}, "pyradiomics": {"rtol": 1e-6, "atol": 1e-12}, "OpenCV": {"atol": 5e-4}}
EXAMPLES = [
    pytest.param(peer, block, id=f"{peer}-{index}", marks=[pytest.mark.extras] if peer == "pyradiomics" else [])
    for peer, section in re.findall(r"^## From (\S+)\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE)
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
]


def test_examples_cover_every_code_block():
    assert 2 * len(EXAMPLES) == PAGE.count("```") > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("peer", "block"), EXAMPLES)
def test_example_matches_peer_values(peer, block):
    if peer == "OpenCV":
        create_opencv_hog((64, 64))  # skips if the peer cannot run
    else:
        pytest.importorskip({"scikit-image": "skimage", "pyradiomics": "radiomics"}[peer])
    image = load_xray(0, (128, 160))
    namespace = {"image": image, "mask": image > image.mean()}
    exec(block, namespace)
    actual, expected = namespace["actual"], namespace["expected"]
    if isinstance(actual, dict):
        assert list(actual) == list(expected)
        names = [name for name in expected if not name.startswith("diagnostics")]
        actual, expected = ([float(result[name]) for name in names] for result in (actual, expected))
    assert_allclose(actual, expected, **TOLERANCES[peer])
