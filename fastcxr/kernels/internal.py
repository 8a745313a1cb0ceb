"""Low-level kernels and their input checks, for the decoders and estimators of fastcxr.

Other subpackages import only from `fastcxr.kernels`, this module, `threads` and `device`. These names are not public
and may change in any release.
"""

from fastcxr.kernels._arrays import (
    MAX_PIXELS,
    check_array_convertible,
    check_finite_rows,
    check_images,
    check_matrix,
    check_pixel_count,
)
from fastcxr.kernels._assign import assign_words, validate_words
from fastcxr.kernels._cascade import OUTLINE_POINT_COUNT, DenseLayer, Stage, run_stages
from fastcxr.kernels._decode import inflate_scanlines, to_float, to_grey, unfilter_rows
from fastcxr.kernels._hog import compute_stretched_hog
from fastcxr.kernels._image_filters import (
    Box,
    compute_exact_lbp,
    compute_gradient_magnitude,
    compute_laplacian_of_gaussian,
    iterate_wavelet_bands,
)
from fastcxr.kernels._images import PixelValueError, has_valid_pixels
from fastcxr.kernels._interpolation import Interpolator, interpolate_grid
from fastcxr.kernels._kmeans import find_nearest_words, init_kmeans_plus_plus, reseed_empty_words, run_lloyd
from fastcxr.kernels._lbp_plan import prepare_lbp
from fastcxr.kernels._lookup import apply_lookup_table
from fastcxr.kernels._lungs import (
    GEOMETRY_AFFINE,
    GEOMETRY_CONFIDENCE,
    GEOMETRY_OUTLINE,
    LungFinder,
    make_lung_geometry,
    measure_lungs,
)
from fastcxr.kernels._native import (
    NativeFeature,
    PngChunks,
    SourceImage,
    Vocabulary,
    is_plain_jpeg,
    read_small_file,
    start_file_readahead,
)
from fastcxr.kernels._native_features import (
    HASH_SIDE_LENGTH,
    make_aligned_maps,
    make_folded_feature,
    make_hash_feature,
    make_hog_feature,
    make_lbp_feature,
    make_masked_feature,
    make_thumbnail_feature,
)
from fastcxr.kernels._neighbourhoods import WEIGHTING_NORMS, Neighbourhood
from fastcxr.kernels._pipeline import (
    STATUS_INVALID_PIXELS,
    STATUS_OK,
    FeatureStep,
    NativePipeline,
    compute_native_feature,
    make_source_image,
)
from fastcxr.kernels._radiomics import (
    MAX_NATIVE_LEVELS,
    LevelCountError,
    TextureOptions,
    compute_region_features,
    count_components,
    find_bounding_box,
    validate_binning,
)
from fastcxr.kernels._shape import compute_slice_shape_features
from fastcxr.kernels._stencil import correlate
from fastcxr.kernels._surf import grid_surf, make_grid
from fastcxr.kernels._surf_plan import BLOCK_WIDTHS, SURF_DESCRIPTOR_LENGTH, Grid
from fastcxr.kernels._top_k import DISTANCE_METRICS, TopK, find_top_k
from fastcxr.kernels._warp import fill_polygons, warp_affine
from fastcxr.kernels.cpu.kmeans import compute_column_max_abs, iter_row_blocks, sum_by_word
from fastcxr.kernels.cuda.batches import map_batches, run_in_batches
from fastcxr.kernels.cuda.encoding import encode_histograms_on_gpu, encode_vlad_on_gpu
from fastcxr.kernels.cuda.inputs import (
    check_finite_gpu_rows,
    convert_to_gpu_matrix,
    convert_to_gpu_stack,
    remove_gpu_offsets,
)
from fastcxr.kernels.cuda.resampling import stretch_in_place, write_resized, write_warped
from fastcxr.kernels.cuda.streams import allocate_pinned, use_pooled_stream
