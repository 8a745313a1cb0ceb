"""Loads the one image that an attribution method explains."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from fastcxr._utils.typing import FeatureMatrix
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import ImageError, InputError
from fastcxr.features.batch_extractor import BatchExtractor, find_withheld
from fastcxr.features.outcomes import format_image_name
from fastcxr.features.preprocessing import PreparedImage, Shape, Source, View, to_source_sequence
from fastcxr.linalg.samples import Samples
from fastcxr.models.image_pipeline import get_requires_frontal
from fastcxr.workflows.data.prepared_dataset import get_required_columns


@dataclass(frozen=True, eq=False)
class ExplainedImage:
    """One image as a model sees it: its views, its features, and the table row that the head requires."""

    name: str
    batch_extractor: BatchExtractor
    loaded: PreparedImage
    features: NDArray[np.float32]
    table: pd.DataFrame | None
    is_withheld: bool

    @classmethod
    def load(cls, model: Pipeline, image: Source) -> Self:
        """Decode `image`, which is any source or one row of a Dataset or DataFrame, and compute its features."""
        requires_frontal, columns = get_requires_frontal(model), get_required_columns(model[1:])
        batch_extractor = model[0].make_batch_extractor(check_views=bool(requires_frontal))
        table: pd.DataFrame | None
        if isinstance(image, Dataset):
            sources = batch_extractor.loader.build_sources(image.paths, image.resolve_file_column)
            table = image.select_columns(columns)
        elif isinstance(image, pd.DataFrame):
            sources, table = to_source_sequence(image), image
        else:
            sources, table = [image], None
        if not len(sources):
            raise InputError("`image` has no rows. Pass one row of a Dataset or DataFrame.")
        if columns and (table is None or not set(columns) <= set(table.columns)):
            raise InputError(
                f"The model uses the columns {', '.join(columns)}, so `image` must be a row of a Dataset or DataFrame "
                "that has them."
            )
        name = format_image_name(sources, 0)
        try:
            loaded = batch_extractor.loader.load_image(sources[0])
        except ImageError as error:
            raise ImageError(f"{name}: {error}") from None
        features, records, _ = batch_extractor.extract_batch([loaded], 1)
        if records[0].error:
            raise ImageError(f"{name}: {records[0].error}")
        [is_withheld] = find_withheld(records, batch_extractor.extractors, False, requires_frontal)
        return cls(name, batch_extractor, loaded, features[0], table if columns else None, bool(is_withheld))

    def pack_samples(self, matrix: FeatureMatrix) -> FeatureMatrix | Samples:
        """Return the input of the head for the feature rows in `matrix`, each with the table row of this image."""
        return matrix if self.table is None else Samples(matrix, self.table.iloc[[0] * len(matrix)])

    @property
    def view_shape(self) -> Shape:
        """The shape of the largest view."""
        height, width = max(self.loaded.prepared.values(), key=np.size).shape
        return height, width

    @property
    def map_shape(self) -> Shape:
        """The shape of an attribution map, which covers the whole image."""
        if not self.batch_extractor.requires_lungs:
            return self.view_shape
        # The model's input is not a plain resize, so keep the original aspect ratio.
        original_shape = self.loaded.pixels.shape
        height, width = (max(1, round(side * max(self.view_shape) / max(original_shape))) for side in original_shape)
        return height, width

    def resize_to_map(self) -> NDArray[np.float32]:
        """Return the whole image with the shape `map_shape`, scaled to [0, 1]."""
        return self.loaded.resample_to_view(self.loaded.pixels, View(self.map_shape), stretch=True)
