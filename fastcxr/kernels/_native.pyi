from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, final

from numpy.typing import NDArray
from typing_extensions import disjoint_base

_Array = NDArray[Any]

MAX_PIXEL_VALUE: float
WORD_BOUNDS_BYTES: int

def cpu_supports(isa: str) -> bool: ...
def get_active_table_address() -> int: ...
def use_kernels(capsule: object) -> None: ...

@final
class AxisFilter:
    def __new__(cls, first: _Array, centre: _Array, weights: _Array) -> AxisFilter: ...

def resize(
    images: _Array,
    down: AxisFilter,
    across: AxisFilter,
    full_scale: float,
    stretch: bool,
    out: _Array,
    first: int,
    last: int,
    start: int,
    stop: int,
) -> int: ...

@final
class Hog:
    def __new__(
        cls,
        *,
        block: tuple[int, int],
        y_weights: _Array,
        x_weights: _Array,
        bin_edges: _Array,
        arctangent: Sequence[float],
        merge_x_slots: bool,
        by_octant: bool,
        signed_angles: bool,
        nearest_bin: bool,
        one_sided_border: bool,
        column_major: bool,
        norm: int,
        epsilons: tuple[float, float, float],
        term_starts: _Array,
        terms: _Array,
    ) -> Hog: ...
    @property
    def address(self) -> int: ...
    def run(self, images: _Array, out: _Array, first: int, last: int, start: int, stop: int) -> int: ...
    def run_stretched(self, images: _Array, out: _Array, first: int, last: int, start: int, stop: int) -> int: ...

def project(x: _Array, directions: _Array, out: _Array) -> None: ...
def apply_lookup_table(values: _Array, table: _Array, out: _Array) -> None: ...

@final
class Surf:
    def __new__(cls, half: int, offsets: Sequence[int], weights: Sequence[float]) -> Surf: ...
    @property
    def address(self) -> int: ...
    def run(
        self,
        images: _Array,
        index: int,
        white: float,
        bounds: tuple[float, float],
        ys: range,
        xs: range,
        out: _Array,
    ) -> None: ...

def find_value_range(images: _Array, index: int) -> tuple[float, float] | None: ...
def integrate(images: _Array, is_signed: bool, out: _Array, first: int, last: int, *_: int) -> int: ...

@final
class Vocabulary:
    def __new__(cls, source: _Array) -> Vocabulary: ...
    def assign(self, x: _Array, labels: _Array) -> int: ...
    def reassign(
        self,
        x: _Array,
        labels: _Array,
        row_bounds: _Array,
        shifts: _Array,
        largest_shifts: _Array,
        word_distances: _Array,
        sums: _Array,
        counts: _Array,
        gains: _Array,
        negated_gains: _Array,
    ) -> tuple[int, int]: ...

def compute_squared_distances(x: _Array, words: _Array, labels: _Array, out: _Array) -> None: ...
def add_by_label(x: _Array, labels: _Array, sums: _Array, gains: _Array) -> None: ...
def update_column_max_abs(x: _Array, max_bits: _Array) -> None: ...

@final
class QuantisedRows:
    def __new__(
        cls, values: _Array, origin: _Array, is_normalised: bool, indices: _Array, groups: _Array
    ) -> QuantisedRows: ...
    def quantise(self, start: int, stop: int) -> int: ...

@final
class TopKSearch:
    def __new__(cls, queries: QuantisedRows, index_stops: _Array, distances: _Array, indices: _Array) -> TopKSearch: ...
    @property
    def panel_count(self) -> int: ...
    def add_references(self, references: QuantisedRows, first_panel: int, stop_panel: int) -> None: ...

@final
class Lbp:
    def __new__(cls, method: int, margin: int, tap_starts: _Array, taps: _Array, weights: _Array) -> Lbp: ...
    def run(self, images: _Array, out: _Array, first: int, last: int, start: int, stop: int) -> int: ...

@final
class Region:
    def __new__(cls, rows: int, columns: int, levels: int, n_pixels: int) -> Region: ...
    def compute_features(
        self,
        image: _Array,
        mask: _Array | None,
        sorted_values: _Array,
        edges: _Array,
        isotropic: _Array,
        by_direction: _Array,
        scaled: _Array | None,
        level_image: _Array | None,
    ) -> tuple[int, list[bool]]: ...
    def count_zones(self, image: _Array, mask: _Array, edges: _Array) -> int: ...
    def copy_runs(self, out: _Array) -> None: ...
    def write_pair_features(self, pairs: _Array, is_symmetric: bool, out: _Array, scaled: _Array | None) -> bool: ...
    def write_size_features(self, matrix: _Array, out: _Array) -> None: ...
    def write_tone_features(self, tone_differences: _Array, out: _Array) -> None: ...

def count_level_pairs(levels: _Array, dy: int, dx: int, counts: _Array) -> None: ...
def count_neighbour_levels(
    levels: _Array, offsets: _Array, tolerance: int, dependence: _Array, tone_sums: _Array
) -> None: ...
def sum_shifted(source: _Array, offsets: _Array, weights: _Array, out: _Array) -> None: ...
def apply_recursions(image: _Array, axis: int, coefficients: _Array, out: _Array) -> None: ...
def write_gradient_magnitude(padded: _Array, y_weight: float, x_weight: float, out: _Array) -> None: ...
def set_lbp_bit(
    padded: _Array,
    margin: int,
    dy: float,
    dx: float,
    y_fractions: _Array,
    x_fractions: _Array,
    bit: float,
    codes: _Array,
) -> None: ...
def run_spline_recursions(values: _Array, pole: float) -> None: ...
def add_spline_terms(
    coefficients: _Array,
    rows: _Array,
    y_weights: _Array,
    columns: _Array,
    x_weights: _Array,
    z_weight: float,
    out: _Array,
) -> None: ...

@final
class TextureMaps:
    def __new__(
        cls,
        *,
        mask: _Array,
        values: _Array | None,
        levels: _Array | None,
        max_level: int,
        is_constant: bool,
        radius: int,
        offsets: _Array,
        maps: dict[int, _Array],
    ) -> TextureMaps: ...
    def write_tile(self, top: int, bottom: int, left: int, right: int) -> None: ...

def count_cooccurrences(image: _Array, mask: _Array | None, offsets: _Array, counts: _Array) -> None: ...
def scale_cooccurrences(counts: _Array, symmetric: bool, divisors: _Array, out: _Array) -> None: ...
def sum_matrix_rows(matrices: _Array, shift: int, out: _Array) -> None: ...
def sum_matrix_columns(matrices: _Array, sums: _Array, squares: _Array | None) -> None: ...
def sum_entropy_terms(matrices: _Array, totals: _Array, out: _Array) -> None: ...

INFLATE_PADDING_BYTES: int

@final
class PngChunks:
    def __new__(cls, data: bytes) -> PngChunks: ...
    @property
    def end(self) -> int: ...
    @property
    def expected_crc(self) -> int: ...
    @property
    def stream_size(self) -> int: ...
    @property
    def metadata(self) -> dict[bytes, bytes]: ...
    def inflate(self, out: _Array) -> int | None: ...

def unfilter(
    data: _Array, rows: int, columns: int, channels: int, sample_bytes: int, grey: bool, out: _Array
) -> bool: ...
def to_grey(samples: _Array, channels: int, sample_bytes: int, blue_first: bool, out: _Array) -> None: ...
def apply_stencil(
    padded: _Array, top: int, left: int, offsets: _Array, weights: _Array, parity: int, out: _Array
) -> None: ...
def divide_pixels(image: _Array, white: float, out: _Array) -> None: ...
def warp(pixels: _Array, affine: _Array, full_scale: float, stretch: bool, out: _Array) -> bool: ...
def fill_polygon(corners: _Array, value: int, out: _Array) -> None: ...

@final
class Stage:
    def __new__(
        cls,
        mean: _Array,
        fit: _Array,
        normals: _Array,
        strips: bool,
        reach: float,
        shape: tuple[int, int],
        hog: Hog,
        n_features: int,
        layers: Sequence[tuple[_Array, _Array, _Array]],
    ) -> Stage: ...
    def run(self, pixels: _Array, outline: _Array, inputs: _Array) -> None: ...

@final
class Cascade:
    def __new__(cls, stages: tuple[Stage, ...]) -> Cascade: ...
    def run(self, pixels: _Array, outline: _Array) -> float: ...

_FilterFactory = Callable[[int, int], AxisFilter]

LUNG_GEOMETRY_LENGTH: int

@final
class SourceImage:
    def __new__(cls, pixels: _Array, full_scale: float, pixel_aspect: float) -> SourceImage: ...
    @property
    def shape(self) -> tuple[int, int]: ...

@final
class LungFinder:
    def __new__(
        cls,
        cascade: Cascade,
        initial_outline: _Array,
        side_length: int,
        min_side_length: int,
        get_filter: _FilterFactory,
    ) -> LungFinder: ...
    def locate(
        self, sources: list[SourceImage], out: _Array, classifier: Stage | None = None, scores: _Array | None = None
    ) -> None: ...

def measure_lungs(geometry: _Array, box: _Array, frame_size: _Array, aligned_outline: _Array) -> None: ...

@disjoint_base
class NativeFeature:
    @property
    def length(self) -> int: ...
    @property
    def shape(self) -> tuple[int, int] | None: ...
    @property
    def needs_lungs(self) -> bool: ...
    def run(self, pixels: _Array, geometry: _Array | None, out: _Array) -> None: ...

@final
class HogFeature(NativeFeature):
    def __init__(self, hog: Hog, shape: tuple[int, int], length: int) -> None: ...

@final
class MaskedFeature(NativeFeature):
    def __init__(self, feature: NativeFeature, box: tuple[int, int, int, int] | None, indices: _Array) -> None: ...

@final
class ThumbnailFeature(NativeFeature):
    def __init__(self, down: AxisFilter, across: AxisFilter, shape: tuple[int, int]) -> None: ...

@final
class LbpFeature(NativeFeature):
    def __init__(self, lbp: Lbp, grid: tuple[int, int], code_count: int) -> None: ...

@final
class AlignedMaps(NativeFeature):
    def __init__(
        self, side_length: int, edges: list[HogFeature], patterns: LbpFeature, get_filter: _FilterFactory
    ) -> None: ...

@final
class FoldedFeature(NativeFeature):
    def __init__(self, maps: NativeFeature, symmetry_indices: _Array) -> None: ...

@final
class HashFeature(NativeFeature):
    def __init__(
        self,
        shape: tuple[int, int],
        down: AxisFilter,
        across: AxisFilter,
        blur: _Array,
        bases: _Array,
        windows: _Array,
        coefficient_indices: _Array,
    ) -> None: ...

@final
class Pipeline:
    def __new__(
        cls,
        views: list[tuple[tuple[int, int] | None, bool]],
        steps: list[tuple[NativeFeature, int, int, int]],
        get_filter: _FilterFactory,
    ) -> Pipeline: ...
    def run(
        self,
        sources: list[SourceImage],
        geometries: _Array | None,
        view_arrays: list[list[_Array | None]] | None,
        outputs: tuple[_Array, ...],
        rows: list[int],
    ) -> list[int]: ...

def read_small_file(path: str | PathLike[str]) -> bytes | None: ...
def start_file_readahead(paths: list[str | PathLike[str]]) -> None: ...
def is_plain_jpeg(content: bytes, max_pixels: int) -> bool: ...
