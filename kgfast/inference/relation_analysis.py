"""Compares relation embeddings: with their inverses, and between two models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgfast import ops
from kgfast.data.rows import Ids
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.link_predictor import Model

# Every relation has some nearest inverse. Below this cosine that is no evidence.
_MIN_COSINE = 0.3
_MAX_BLOCK_SCORES = 2**21


def analyze_inverses(model: Model) -> dict[str, Any]:
    """Returns the `symmetric`, `converse` and `relations` entries of `kgfast.relations`."""
    if not model.get_embedding_model().learns_directions:
        raise KgfastError(
            f"This {model.kind} model's embeddings cannot show symmetry. Try ssme or complex."
        )
    names, forward, inverse = _normalize_embeddings(model)
    cosines, nearest = (part[:, 0].tolist() for part in ops.top_k(forward, inverse, 1))
    symmetries = (forward * inverse).sum(1).tolist()
    is_close = [cosine >= _MIN_COSINE for cosine in cosines]
    return {
        "symmetric": [name for i, name in enumerate(names) if nearest[i] == i and is_close[i]],
        "converse": [
            [names[i], names[j]]
            for i, j in enumerate(nearest)
            if i < j and nearest[j] == i and is_close[i] and is_close[j]
        ],
        "relations": {
            name: {
                "symmetry": symmetries[i],
                "nearest_inverse": names[nearest[i]],
                "cosine": cosines[i],
            }
            for i, name in enumerate(names)
        },
    }


def compute_inverse_cosines(model: Model, max_count: int) -> tuple[Ids, np.ndarray]:
    """Returns at most `max_count` relation ids, and [n, n] cosines of each with each one's inverse.

    They are the most frequent relations, each followed by its converse if it has one, so that
    converse pairs show as blocks on the diagonal.
    """
    _, forward, inverse = _normalize_embeddings(model)
    relation_ids = np.flatnonzero(model.graph.get_trained_relation_mask())
    counts = np.bincount(model.graph.train[:, 1], minlength=len(model.graph.relations))
    frequent = np.argsort(-counts[relation_ids], kind="stable")[:max_count]
    cosines, nearest = (part[:, 0].numpy() for part in ops.top_k(forward[frequent], inverse, 1))
    pairs = np.column_stack([frequent, np.where(cosines >= _MIN_COSINE, nearest, frequent)])
    rows = list(dict.fromkeys(pairs.ravel().tolist()))[:max_count]
    return relation_ids[rows], (forward[rows] @ inverse[rows].T).numpy()


def _normalize_embeddings(model: Model) -> tuple[list[str], Tensor, Tensor]:
    """Returns the trained relations' ids, their unit embeddings, and those of their inverses."""
    trained = model.graph.get_trained_relation_mask()
    embeddings = torch.nn.functional.normalize(
        model.get_embedding_model().get_relation_embeddings().detach().cpu()
    )
    forward, inverse = (half[torch.from_numpy(trained)] for half in embeddings.chunk(2))
    return model.graph.relations.ids.filter(trained).to_pylist(), forward, inverse


def compute_overlap(first: Model, second: Model, sizes: Sequence[int]) -> dict[str, float]:
    """Returns, for each N in `sizes`, the shared fraction of the N most similar relation pairs."""
    normalized = [_normalize_embeddings(model) for model in (first, second)]
    shared = sorted(set(normalized[0][0]) & set(normalized[1][0]))
    if len(shared) < 2:
        raise KgfastError("The two models share fewer than two relations.")
    if min(sizes, default=0) < 1:
        raise KgfastError("The number of pairs to compare must be at least 1.")
    # Asking for every pair would give 1 whatever the models are, so such sizes become a quarter.
    pair_count = len(shared) * (len(shared) - 1) // 2
    sizes = sorted({size if size < pair_count else max(1, pair_count // 4) for size in sizes})
    orders = []
    for names, forward, _ in normalized:
        row_by_name = {name: row for row, name in enumerate(names)}
        embeddings = forward[[row_by_name[name] for name in shared]]
        orders.append(_find_most_similar_pairs(embeddings, sizes[-1]))
    return {str(n): len(np.intersect1d(orders[0][:n], orders[1][:n])) / n for n in sizes}


def _find_most_similar_pairs(embeddings: Tensor, pair_count: int) -> Ids:
    """Returns keys `i * len(embeddings) + j`, with i < j, of the largest dot products.

    There are `pair_count`, in descending order of product, and ties in ascending order of key.
    """
    row_count = len(embeddings)
    block_size = max(1, _MAX_BLOCK_SCORES // row_count)
    best_scores, best_keys = np.empty(0, np.float32), np.empty(0, np.int64)
    threshold = -np.inf
    for start in range(0, row_count, block_size):
        scores = (embeddings[start : start + block_size] @ embeddings[start:].T).numpy()
        rows, columns = np.nonzero(np.triu(scores > threshold, 1))
        best_scores = np.append(best_scores, scores[rows, columns])
        best_keys = np.append(best_keys, (start + rows) * row_count + start + columns)
        order = np.argsort(-best_scores, kind="stable")[:pair_count]
        best_scores, best_keys = best_scores[order], best_keys[order]
        if len(order) == pair_count:
            threshold = best_scores[-1]
    return best_keys
