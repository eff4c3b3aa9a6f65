"""Parses and validates edge weights."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kgfast.errors import KgfastError

Weights = NDArray[np.float32]

NUMBER_PATTERN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"


def parse_weights(column: pa.DictionaryArray, locate: Callable[[int], str]) -> Weights:
    """Converts a column of strings to [n] weights. `locate(row)` names a row in an error."""
    indices = np.asarray(column.indices)
    is_number = np.asarray(pc.match_substring_regex(column.dictionary, NUMBER_PATTERN), dtype=bool)
    for row in np.flatnonzero(~is_number[indices])[:1].tolist():
        text = column[row].as_py()
        advice = " Write it with a decimal point and no comma." if "," in text else ""
        raise KgfastError(f"{locate(row)}: the weight {text!r} is not a number.{advice}")
    # A value in the dictionary may be on no row.
    numbers = pc.if_else(is_number, column.dictionary, "0")
    return validate_weights(np.asarray(numbers.cast(pa.float64()))[indices], locate)


def validate_weights(values: np.ndarray, locate: Callable[[int], str]) -> Weights:
    """Returns [n] `values` as float32, or raises an error for the first that is out of range."""
    if values.dtype.kind not in "buif":
        raise KgfastError(f"Weights must be real numbers, not {values.dtype}.")
    is_valid = (values == 0) | ((values >= 1e-30) & (values <= 1e30))
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise KgfastError(
            f"{locate(row)}: a weight must be 0 or from 1e-30 to 1e30, not {values[row]}."
        )
    return values.astype(np.float32)
