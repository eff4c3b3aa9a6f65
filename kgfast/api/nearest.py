"""`nearest`: nearest neighbours by the cosine of embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from kgfast.data.records import create_records
from kgfast.data.rows import RaggedArray
from kgfast.errors import KgfastError, check_count
from kgfast.evaluation.scorers import create_scorer
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.inference.artifacts.vectors import Vectors, get_entity_vectors
from kgfast.models import Decoder, DenseScoreFunction, FactorizedScoreFunction
from kgfast.runtime import resolve_device, use_threads
from kgfast.storage.artifacts import StrPath

# With fewer queries, scaling their scores costs less than normalizing every embedding.
_MIN_QUERIES_TO_NORMALIZE = 32


def nearest(
    model: Vectors | Model | StrPath,
    names: str | int | Sequence[str | int],
    *,
    top: int = 10,
    threads: int | None = None,
    device: str | torch.device | None = None,
) -> list[dict[str, Any]]:
    """Finds each named node's nearest other nodes by cosine similarity.

    Args:
        model: what `embed` or `train` returned, or its directory.
        names: the query nodes' ids or display names.
        top: the number of neighbours per query.
        threads: the number of CPU threads. By default, torch's.
        device: where to search. By default, where the embeddings are.

    Returns:
        Rows of "query", "entity" and "score", best first for each query.
    """
    check_count("top", top)
    model = get_entity_vectors(model)
    nodes, queries = model.nodes, model.nodes.resolve_all(model.nodes.to_list(names))
    with use_threads(threads):
        vectors = model.vectors.to(resolve_device(device or model.vectors.device))
        norms = vectors.norm(dim=1)
        has_vector, scales = (norms > 0).cpu().numpy(), 1 / norms.clamp(min=1e-12)
        for node in queries[~has_vector[queries]][:1].tolist():
            raise KgfastError(f"{nodes.format_name(node)} has no edge, so it has no neighbours.")
        if len(queries) < _MIN_QUERIES_TO_NORMALIZE:
            scorer = create_scorer(
                DenseScoreFunction(
                    lambda ids, _: (F.normalize(vectors[ids]) @ vectors.T).mul_(scales),
                    len(nodes),
                    vectors.device,
                )
            )
        else:
            units = vectors * scales[:, None]
            scorer = create_scorer(
                FactorizedScoreFunction(lambda ids, _: units[ids], Decoder(units))
            )
        pairs, excluded = np.column_stack([queries, 0 * queries]), RaggedArray.from_scalars(queries)
        scores, ids = scorer.select_top_k(pairs, top, excluded, has_vector)
    is_valid = ids >= 0
    return create_records(
        nodes.get_list_columns("query", np.repeat(queries, is_valid.sum(1)))
        | nodes.get_list_columns("entity", ids[is_valid])
        | {"score": scores[is_valid].tolist()}
    )
