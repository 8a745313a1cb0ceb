import numba

from fastcxr.kernels import assign_words, grid_surf, hog, integral_image, project


@numba.njit(nogil=True)
def compute_features(image, words, directions):
    """Return an image's mean, its HoG projected on some directions, and the word of each SURF descriptor."""
    projected = project(hog(image).reshape(1, -1), directions)[0]
    return integral_image(image)[-1, -1] / image.size, projected, assign_words(grid_surf(image, 8, (32,)), words)
