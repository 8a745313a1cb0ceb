# The body of every per-ISA module: all kernels, and the function table through which native.pyx calls them.
from contract cimport Kernels
from cpython.pycapsule cimport PyCapsule_New

include "pixels.pxi"
include "intensity.pxi"
include "resize.pxi"
include "stretch.pxi"
include "warp.pxi"
include "hog_votes.pxi"
include "hog.pxi"
include "project.pxi"
include "integral.pxi"
include "surf.pxi"
include "assign.pxi"
include "word_bounds.pxi"
include "top_k.pxi"
include "lbp.pxi"
include "texture.pxi"
include "moments.pxi"
include "exact_filters.pxi"
include "glcm_formulas.pxi"
include "spectral_radius.pxi"
include "window_statistics.pxi"
include "window_glcm.pxi"
include "grey.pxi"
include "huffman.pxi"
include "inflate.pxi"
include "unfilter.pxi"
include "stencil.pxi"
include "cascade.pxi"
include "dense.pxi"

cdef Kernels table
table.find_value_range = find_value_range
table.shift_and_scale = shift_and_scale
table.get_resize_scratch_size = get_resize_scratch_size
table.resize = resize
table.stretch = stretch
table.warp = warp
table.get_hog_scratch_size = get_hog_scratch_size
table.hog = hog
table.project32 = project32
table.project64 = project64
table.integrate = integrate
table.get_surf_scratch_size = get_surf_scratch_size
table.surf = surf
table.get_assign_scratch_size = get_assign_scratch_size
table.assign = assign
table.tighten_bounds = tighten_bounds
table.compute_squared_distance = compute_squared_distance
table.add_fixed_point = add_fixed_point
table.query_panel_size = BLOCK
table.quantise_rows = quantise_rows
table.pack_query_panels = pack_query_panels
table.search_top_k = search_top_k
table.lbp = lbp
table.get_texture_scratch_size = get_texture_scratch_size
table.count_texture = count_texture
table.compute_central_moments = compute_central_moments
table.sum_shifted = sum_shifted
table.get_recursion_scratch_size = get_recursion_scratch_size
table.apply_recursions = apply_recursions
table.get_statistic_maps_scratch_size = get_statistic_maps_scratch_size
table.write_statistic_maps = write_statistic_maps
table.get_glcm_maps_scratch_size = get_glcm_maps_scratch_size
table.write_glcm_maps = write_glcm_maps
table.to_grey = to_grey
table.divide_pixels = divide_pixels
table.get_inflate_scratch_size = get_inflate_scratch_size
table.inflate = inflate
table.get_unfilter_scratch_size = get_unfilter_scratch_size
table.unfilter = unfilter
table.apply_stencil = apply_stencil
table.sample_lines = sample_lines
table.apply_root_normalisation = apply_root_normalisation
table.apply_layer = apply_layer
table.multiply_matrices = multiply_matrices
table.apply_tanh = apply_tanh

kernels = PyCapsule_New(&table, "fastcxr.kernels", NULL)
