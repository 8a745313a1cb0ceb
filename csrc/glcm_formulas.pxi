# The GLCM formulas that the features of a region and of a sliding window share. Grey levels run from 1.
from contract cimport (
    AUTOCORRELATION,
    CLUSTER_PROMINENCE,
    CLUSTER_SHADE,
    CLUSTER_TENDENCY,
    CONTRAST,
    CORRELATION,
    DIFFERENCE_AVERAGE,
    ID,
    IDM,
    IDMN,
    IDN,
    IMC1,
    IMC2,
    INVERSE_VARIANCE,
    JOINT_AVERAGE,
    JOINT_ENTROPY,
    SUM_AVERAGE,
    SUM_SQUARES,
)
from libc.float cimport DBL_EPSILON
from libc.math cimport expm1, sqrt


cdef struct Marginal:  # of a GLCM
    double mean
    double variance
    double entropy
    Py_ssize_t level_count


cdef inline void add_difference_terms(double* out, double p, double k, double max_level) noexcept nogil:
    """Add the terms of the pairs whose levels differ by `k`, of probability `p`, to CONTRAST..INVERSE_VARIANCE."""
    out[CONTRAST] += p * k * k
    out[DIFFERENCE_AVERAGE] += p * k
    out[ID] += p / (1 + k)
    out[IDM] += p / (1 + k * k)
    out[IDMN] += p / (1 + (k / max_level) * (k / max_level))
    out[IDN] += p / (1 + k / max_level)
    out[INVERSE_VARIANCE] += p / (k * k) if k else 0


cdef inline void add_cluster_terms(double* out, double p, double k) noexcept nogil:
    """Add the terms of the pairs, of probability `p`, whose sum of levels exceeds the mean sum by `k`."""
    out[CLUSTER_TENDENCY] += p * k * k
    out[CLUSTER_SHADE] += p * k * k * k
    out[CLUSTER_PROMINENCE] += p * k * k * k * k


cdef inline void derive_joint_features(double* out, Marginal x, Marginal y) noexcept nogil:
    """Write the features that follow from the two marginals, and from CONTRAST, CLUSTER_TENDENCY and JOINT_ENTROPY."""
    # From the variances of i + j and i - j.
    cdef double covariance = (out[CLUSTER_TENDENCY] - out[CONTRAST] + (x.mean - y.mean) * (x.mean - y.mean)) / 4
    cdef double information = 0
    out[JOINT_AVERAGE], out[SUM_AVERAGE], out[SUM_SQUARES] = x.mean, x.mean + y.mean, x.variance
    out[AUTOCORRELATION], out[CORRELATION], out[IMC1], out[IMC2] = covariance + x.mean * y.mean, 1, 0, 0
    if x.level_count > 1 and y.level_count > 1:
        information = x.entropy + y.entropy - out[JOINT_ENTROPY]
        out[CORRELATION] = covariance / (sqrt(x.variance * y.variance) + DBL_EPSILON)
    if information > 0:
        out[IMC1], out[IMC2] = -information / max(x.entropy, y.entropy), sqrt(-expm1(-2 * information))
