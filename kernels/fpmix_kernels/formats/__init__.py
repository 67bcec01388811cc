"""The narrow formats, their tiles and `QTensor`. `table.py` lists the formats; other code asks their descriptions."""

from fpmix_kernels.formats.checks import (
    as_block,
    as_format,
    check_matmul,
    check_qtensor,
    check_quantize,
    check_scale_values,
)
from fpmix_kernels.formats.description import Format, Scales
from fpmix_kernels.formats.dtypes import FLOATS, check_float, dtype_name
from fpmix_kernels.formats.qtensor import Cast, QTensor, Sides, format_of, value_shape
from fpmix_kernels.formats.table import FORMATS
from fpmix_kernels.formats.tiles import (
    Block,
    as_matrices,
    grid_shape,
    has_scales_along_rows,
    is_square,
    side_shapes,
    tile_width,
)

__all__ = [
    "FLOATS",
    "FORMATS",
    "Block",
    "Cast",
    "Format",
    "QTensor",
    "Scales",
    "Sides",
    "as_block",
    "as_format",
    "as_matrices",
    "check_float",
    "check_matmul",
    "check_qtensor",
    "check_quantize",
    "check_scale_values",
    "dtype_name",
    "format_of",
    "grid_shape",
    "has_scales_along_rows",
    "is_square",
    "side_shapes",
    "tile_width",
    "value_shape",
]
