"""A sparse boolean matrix on a device, from which each batch expands the rows that it needs."""

import numpy as np
import torch
from torch import Tensor

from kgfast.data.rows import RaggedArray

# How many entries of each row are expanded at once.
_CHUNK_WIDTH = 1024


class SparseMask:
    """Row i is true in the columns of list i. On a GPU every shape is fixed, for CUDA graphs."""

    def __init__(self, rows: RaggedArray, column_count: int, device: torch.device) -> None:
        lengths = np.diff(rows.offsets)
        is_full = lengths == column_count
        lengths[is_full] = 0  # such rows are filled without reading their lists
        self._column_count, self._max_length = column_count, int(lengths.max())
        self._columns, self._starts, self._lengths = (
            torch.tensor(array, device=device) for array in (rows.ids, rows.offsets, lengths)
        )
        self._is_full = torch.from_numpy(is_full).to(device) if is_full.any() else None

    def expand_rows(self, row_ids: Tensor, transpose: bool = False) -> Tensor:
        """Contiguous [len(row_ids), columns] booleans, or with `transpose` [columns, rows]."""
        shape, device = (len(row_ids), self._column_count), row_ids.device
        strides = (1, shape[0]) if transpose else (shape[1], 1)
        # The extra last element takes the writes for positions past the end of a list.
        buffer = torch.zeros(shape[0] * shape[1] + 1, dtype=torch.bool, device=device)
        starts, lengths = self._starts[row_ids, None], self._lengths[row_ids, None]
        row_offsets = torch.arange(shape[0], device=device)[:, None] * strides[0]
        max_length = int(lengths.max()) if row_ids.is_cpu else self._max_length
        for first in range(0, max_length, _CHUNK_WIDTH):
            positions = torch.arange(first, min(first + _CHUNK_WIDTH, max_length), device=device)
            columns = self._columns[(starts + positions).clamp_(max=len(self._columns) - 1)]
            indices = columns.long() * strides[1] + row_offsets
            indices.masked_fill_(positions >= lengths, len(buffer) - 1)
            buffer.index_fill_(0, indices.view(-1), True)
        mask = buffer.as_strided(shape, strides)
        if self._is_full is not None:
            mask |= self._is_full[row_ids, None]
        return mask.T if transpose else mask
