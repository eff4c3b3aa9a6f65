"""TF-IDF features of entity descriptions."""

import warnings
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from kgfast.data.names import Names
from kgfast.text.tokenization import tokenize_texts


class Vocabulary(NamedTuple):
    """Words, and the inverse document frequency of each, [word_count]."""

    words: Names
    idf: Tensor


def compute_tf_idf(
    texts: pa.Array, vocabulary: Vocabulary | None = None
) -> tuple[Tensor, Vocabulary]:
    """Computes (1 + log count) * idf, with L2-normalized rows.

    Args:
        texts: one string per entity.
        vocabulary: the words to count. By default, it is fitted on the non-empty `texts`.

    Returns:
        A float32 CSR tensor, [len(texts), word_count], and the vocabulary.
    """
    from sklearn.feature_extraction.text import TfidfTransformer

    tokens, transformer = tokenize_texts(texts), TfidfTransformer(sublinear_tf=True)
    matrix = tokens.count_words(len(texts), vocabulary.words if vocabulary else None)
    if vocabulary is None:
        documents = matrix[np.diff(matrix.indptr) > 0].astype(np.float64)
        idf = transformer.fit(documents).idf_ if matrix.nnz else np.empty(0)
        vocabulary = Vocabulary(tokens.names, torch.from_numpy(idf).float())
    if matrix.nnz:  # scikit-learn rejects a matrix without columns
        transformer.idf_ = vocabulary.idf.numpy()
        matrix = transformer.transform(matrix, copy=False)
    offsets, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR is in beta"
        features = torch.sparse_csr_tensor(
            offsets.long(), columns.long(), values.float(), matrix.shape, check_invariants=False
        )
    return features, vocabulary
