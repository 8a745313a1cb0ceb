"""The 2-D reference values of the IBSI digital phantom.

The phantom (github.com/theibsi/data_sets) and the values (the reference manual, github.com/theibsi/ibsi-doc) are by
Alex Zwanenburg and the Image Biomarker Standardisation Initiative, under CC BY 4.0.
"""

import numpy as np
import pytest

from fastcxr import PyRadiomics

# Four slices of four rows. 0 is outside the mask.
SLICES = ["14411 14611 41641 44641", "14411 11611 01311 44611", "14400 11111 11011 11611", "14400 11111 11111 11611"]
# By pyradiomics' name: IBSI's value for "2D, averaged" or "2D", then that for "2D, slice-merged" if there is one.
REFERENCE_VALUES = {
    "glcm": """
        MaximumProbability 0.519 0.512, JointAverage 2.14 2.14, SumSquares 2.69 2.71, JointEntropy 2.05 2.24,
        DifferenceAverage 1.42 1.4, DifferenceVariance 2.9 3.06, DifferenceEntropy 1.4 1.49, SumAverage 4.28 4.29,
        SumEntropy 1.6 1.79, JointEnergy 0.368 0.352, Contrast 5.28 5.19, Id 0.678 0.683, Idn 0.851 0.854,
        Idm 0.619 0.625, Idmn 0.899 0.901, InverseVariance 0.0567 0.0553, Correlation -0.0121 0.0173,
        Autocorrelation 5.09 5.14, ClusterTendency 5.47 5.66, ClusterShade 7 6.98, ClusterProminence 79.1 80.4,
        Imc1 -0.155 -0.0341, Imc2 0.487 0.263""",
    "glrlm": """
        ShortRunEmphasis 0.641 0.661, LongRunEmphasis 3.78 3.51, LowGrayLevelRunEmphasis 0.604 0.609,
        HighGrayLevelRunEmphasis 9.82 9.74, ShortRunLowGrayLevelEmphasis 0.294 0.311,
        ShortRunHighGrayLevelEmphasis 8.57 8.67, LongRunLowGrayLevelEmphasis 3.14 2.92,
        LongRunHighGrayLevelEmphasis 17.4 16.1, GrayLevelNonUniformity 5.2 20.5,
        GrayLevelNonUniformityNormalized 0.46 0.456, RunLengthNonUniformity 6.12 21.6,
        RunLengthNonUniformityNormalized 0.492 0.441, RunPercentage 0.627 0.627, GrayLevelVariance 3.35 3.37,
        RunVariance 0.761 0.778, RunEntropy 2.17 2.57""",
    "glszm": """
        SmallAreaEmphasis 0.363, LargeAreaEmphasis 43.9, LowGrayLevelZoneEmphasis 0.371, HighGrayLevelZoneEmphasis 16.4,
        SmallAreaLowGrayLevelEmphasis 0.0259, SmallAreaHighGrayLevelEmphasis 10.3, LargeAreaLowGrayLevelEmphasis 40.4,
        LargeAreaHighGrayLevelEmphasis 113, GrayLevelNonUniformity 1.41, GrayLevelNonUniformityNormalized 0.323,
        SizeZoneNonUniformity 1.49, SizeZoneNonUniformityNormalized 0.333, ZonePercentage 0.24, GrayLevelVariance 3.97,
        ZoneVariance 21, ZoneEntropy 1.93""",
    "ngtdm": "Coarseness 0.121, Contrast 0.925, Busyness 2.99, Complexity 10.4, Strength 2.88",
    "gldm": """
        SmallDependenceEmphasis 0.158, LargeDependenceEmphasis 19.2, LowGrayLevelEmphasis 0.702,
        HighGrayLevelEmphasis 7.49, SmallDependenceLowGrayLevelEmphasis 0.0473,
        SmallDependenceHighGrayLevelEmphasis 3.06, LargeDependenceLowGrayLevelEmphasis 17.6,
        LargeDependenceHighGrayLevelEmphasis 49.5, GrayLevelNonUniformity 10.2, DependenceNonUniformity 3.96,
        DependenceNonUniformityNormalized 0.212, GrayLevelVariance 2.7, DependenceVariance 2.73,
        DependenceEntropy 2.71""",
}


@pytest.mark.parametrize(("column", "weighting_norm", "value_count"), [(0, None, 74), (1, "no_weighting", 39)])
def test_execute_matches_ibsi_to_three_digits(column, weighting_norm, value_count):
    extractor = PyRadiomics(binWidth=1, weightingNorm=weighting_norm)
    images = [np.array([list(row) for row in rows.split()]).astype(int) for rows in SLICES]
    results = [extractor.execute(image, image > 0) for image in images]
    expected = {
        f"original_{feature_class}_{name}": float(values[column])
        for feature_class, text in REFERENCE_VALUES.items()
        for name, *values in map(str.split, text.split(","))
        if column < len(values)
    }
    assert len(expected) == value_count
    assert {name: float(f"{np.mean([result[name] for result in results]):.3g}") for name in expected} == expected
