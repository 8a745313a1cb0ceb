import numpy as np
import pytest
from pyradiomics_cases import find_differences, make_itk_image
from sample_data import load_xray

from fastcxr import PyRadiomics, find_lungs

TOPIC = "Texture, selection and updates"

IMAGE_TYPES = {name: {} for name in ("Original", "Wavelet", "Square", "SquareRoot", "Logarithm", "Exponential")}
IMAGE_TYPES["LoG"] = {"sigma": [2.0]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("region", ["whole image", "lungs"])
@pytest.mark.parametrize(("name", "value"), [("binWidth", 25.0), ("binCount", 32)])
def test_parameter_file(compare_timing, name, value, region):
    featureextractor = pytest.importorskip("radiomics.featureextractor")
    pytest.importorskip("SimpleITK").ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    pixels = load_xray(5)
    inside = find_lungs(pixels).mask > 0 if region == "lungs" else np.ones(pixels.shape, bool)
    inside[0, 0] = False  # pyradiomics 3.0.1 rejects a mask without background
    image, mask = (make_itk_image(values, [1, 1]) for values in (pixels, inside.astype(np.uint8)))
    parameters = {"imageType": IMAGE_TYPES, "setting": {name: value}}
    extractor, peer, expected = PyRadiomics(parameters), featureextractor.RadiomicsFeatureExtractor(parameters), {}
    actual = compare_timing(
        f"939 features of seven image types, 400², {region}, {name} {value:g}",
        lambda: extractor.execute(image, mask),
        {"pyradiomics": lambda: expected.update(peer.execute(image, mask))},
        15,
        2,
    )
    assert find_differences(actual, expected) == {}
