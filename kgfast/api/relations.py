"""`relations`: symmetry, converses and similarity, from a model's relation embeddings."""

from collections.abc import Sequence
from typing import Any

from kgfast.inference.artifacts.link_predictor import ModelSource, load_model
from kgfast.inference.relation_analysis import analyze_inverses, compute_overlap

DEFAULT_PAIR_COUNTS = (500, 1000, 2000)


def relations(
    model: ModelSource,
    compare: ModelSource | None = None,
    *,
    pairs: Sequence[int] = DEFAULT_PAIR_COUNTS,
) -> dict[str, Any]:
    """Finds symmetric relations and converse pairs from the relation embeddings.

    A relation is symmetric if its nearest inverse is its own. Two relations are converse if each
    one's nearest inverse is the other's.

    Args:
        model: A saved model's directory, or a `Model`.
        compare: A second model, to compute the `overlap` with.
        pairs: The values of N for `overlap`.

    Returns:
        `symmetric`, `converse`, and each relation's cosines under `relations`. With `compare`, also
        `overlap`: the fraction of their N most similar pairs of relations that the models share.
    """
    model = load_model(model, None)
    report = analyze_inverses(model)
    if compare is not None:
        report["overlap"] = compute_overlap(model, load_model(compare, None), pairs)
    return report
