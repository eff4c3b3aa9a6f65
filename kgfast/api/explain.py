"""`explain`: the relation paths that support a triple."""

from typing import Any

import torch

from kgfast.data.readers.options import ReadOptions
from kgfast.inference.artifacts.link_predictor import ModelSource
from kgfast.inference.session import InferenceSession


def explain(
    model: ModelSource,
    head: str,
    relation: str,
    tail: str,
    *,
    side: str | None = None,
    top: int = 5,
    graph: Any = None,
    read: ReadOptions | None = None,
    threads: int | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Scores a triple, and finds the paths that contribute most to each side's score.

    For many calls with one model, an `InferenceSession` is faster.

    Args:
        model: A saved model's directory, or a `Model`.
        head, relation, tail: Ids or display names.
        side: "tail" or "head", to explain only the prediction of that part. By default, both.
        top: The number of paths for each side.
        graph, read, threads, device: As `predict` takes them.

    Returns:
        The triple's row from `predict`, with `sides`, which maps each explained side to its
        `score`, `parts` and `paths`. The first of those sides is repeated at the top level.
        docs/paths.md lists all the keys.
    """
    session = InferenceSession(model, device, graph=graph, read=read, build_indices=False)
    return session.explain(head, relation, tail, side=side, top=top, threads=threads)
