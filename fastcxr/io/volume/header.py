"""The geometry that NRRD, NIfTI and MetaImage headers share, and its reduction to one slice."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.exceptions import ImageError
from fastcxr.io.image.geometry import PixelSpacing, make_pixel_spacing
from fastcxr.io.image.types import CorruptDataError, validate_image_size

if TYPE_CHECKING:
    from fastcxr._utils.typing import Floats

# A frontal view is displayed with the patient's left on the right, and the feet at the bottom.
_DISPLAY_SIGNS = (1, 1, -1)
# The EXIF code for (is transposed, reverses rows, reverses columns).
_ORIENTATIONS = {
    (False, False, False): 1,
    (False, False, True): 2,
    (False, True, True): 3,
    (False, True, False): 4,
    (True, False, False): 5,
    (True, False, True): 6,
    (True, True, True): 7,
    (True, True, False): 8,
}


@dataclass(frozen=True)
class VolumeGeometry:
    """The grid of a file. Each attribute has one entry per axis, starting with the fastest, as in ITK."""

    sizes: tuple[int, ...]
    spacings: tuple[float, ...]  # in millimetres; 1 if undeclared
    directions: Floats | None = None  # (axes, 3), in left-posterior-superior coordinates; None if undeclared
    origin: tuple[float, ...] = ()  # in the same coordinates
    placeholder_directions: Floats | None = None  # those of NIfTI's `np.eye(4)`, for which `directions` is None

    @property
    def itk_directions(self) -> Floats | None:
        """The directions that ITK reports, including a placeholder."""
        return self.placeholder_directions if self.directions is None else self.directions

    def validate_single_slice(self, image_format: str) -> None:
        """Raise ImageError unless at most two axes are longer than 1, and the slice is within the size limit."""
        if len(self.sizes) < 2 or min(self.sizes) < 1 or len(self.spacings) != len(self.sizes):
            raise CorruptDataError(f"The header declares the sizes {self.sizes} and {len(self.spacings)} spacings")
        if sum(size > 1 for size in self.sizes) > 2:
            raise ImageError(
                f"The {image_format} file is a 3-D volume or has several channels: its sizes are "
                f"{' × '.join(map(str, self.sizes))}. Only 2-D images are supported. Save one slice as a separate file."
            )
        validate_image_size(*self.shape)

    @property
    def slice_axes(self) -> tuple[int, int]:
        """The axes that index the columns and the rows of the slice."""
        column_axis, row_axis = sorted(sorted(range(len(self.sizes)), key=lambda axis: self.sizes[axis] == 1)[:2])
        return column_axis, row_axis

    @property
    def shape(self) -> tuple[int, int]:
        column_axis, row_axis = self.slice_axes
        return self.sizes[row_axis], self.sizes[column_axis]

    @property
    def pixel_spacing(self) -> PixelSpacing | None:
        """The spacing of the stored slice. Writers store exactly 1 × 1 when it is unknown."""
        column_axis, row_axis = self.slice_axes
        spacing = make_pixel_spacing(self.spacings[row_axis], self.spacings[column_axis])
        return None if spacing == (1, 1) else spacing

    @property
    def is_frontal_or_lateral(self) -> bool:
        """Whether the file declares that an axis of the slice runs from head to foot."""
        if self.directions is None or np.array_equal(np.sign(self.directions[:3]), np.eye(3)):
            return False
        return bool((np.abs(self.directions[list(self.slice_axes)]).argmax(axis=1) == 2).any())

    @property
    def has_offset(self) -> bool:
        """Whether the origin is a pixel or more from zero, within the first two coordinates."""
        return any(abs(coordinate) >= 0.999 * min(self.spacings[:2]) for coordinate in self.origin[:2])

    def compute_orientation(self) -> int:
        """Return the EXIF code that converts the stored slice to the layout that ITK-based viewers display."""
        if self.directions is None:
            return 1
        vectors = self.directions[list(self.slice_axes)]
        patient_axes = np.abs(vectors).argmax(axis=1)
        components = vectors[[0, 1], patient_axes]
        # Writers store the identity when the direction is unknown, whichever axis has length 1.
        is_identity = tuple(patient_axes) == self.slice_axes and (components > 0).all()
        if is_identity or patient_axes[0] == patient_axes[1]:
            return 1
        reverses_columns, reverses_rows = (components * np.take(_DISPLAY_SIGNS, patient_axes) < 0).tolist()
        if patient_axes[0] > patient_axes[1]:
            return _ORIENTATIONS[True, reverses_columns, reverses_rows]
        return _ORIENTATIONS[False, reverses_rows, reverses_columns]


def pad_directions(vectors: Floats) -> Floats:
    """Return `vectors`, of shape (axes, dimensions), with exactly three finite components each."""
    directions = np.zeros((len(vectors), 3))
    directions[:, : vectors.shape[1]] = np.nan_to_num(vectors[:, :3])
    return directions
