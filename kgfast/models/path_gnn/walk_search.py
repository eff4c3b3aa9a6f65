"""Finds the walks that made a path GNN's score, from the gradient on each layer's edges."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kgfast import ops
from kgfast.models.base import Walk

# The partial walks that are kept for each node, and the edges that are tried in each layer.
_BEAM_WIDTH, _MAX_EDGE_COUNT = 20, 1000

# A partial walk: its importance, and its (source, relation, target) steps.
_Steps = tuple[tuple[int, int, int], ...]


def find_best_walks(
    plan: ops.Graph, importances: Iterable[Tensor], source: int, answer: int, count: int
) -> list[Walk]:
    """Returns the `count` most important walks from `source` to `answer` that repeat no node.

    A walk takes at most one edge in each layer, and is as important as its least important edge.

    Args:
        importances: for each layer, [edges]: the score's gradient times each edge's weight.
    """
    assert plan.relations is not None
    beams: dict[int, dict[_Steps, float]] = defaultdict(dict, {source: {(): np.inf}})
    for values in importances:
        edges = (values > 0).nonzero()[:, 0]
        edges = edges[values[edges].topk(min(_MAX_EDGE_COUNT, len(edges))).indices]
        senders = torch.searchsorted(plan.offsets, edges, right=True) - 1
        columns = senders, plan.relations[edges], plan.neighbours[edges], values[edges]
        extensions = [
            (target, (*steps, (sender, relation, target)), min(importance, value))
            for sender, relation, target, value in zip(*(x.tolist() for x in columns), strict=True)
            for steps, importance in beams.get(sender, {}).items()
            if _can_extend(steps, source, answer, target)
        ]
        for target, steps, importance in extensions:
            beams[target][steps] = max(importance, beams[target].get(steps, 0.0))
        for target in {extension[0] for extension in extensions}:
            ranked = sorted(beams[target].items(), key=lambda item: -item[1])
            beams[target] = dict(ranked[: max(count + 1, _BEAM_WIDTH)])
    walks = [Walk(np.array(steps), value) for steps, value in beams[answer].items() if steps]
    return walks[:count]


def _can_extend(steps: _Steps, source: int, answer: int, target: int) -> bool:
    """A walk ends at the answer, and returns to the source only if that is the answer."""
    visited = [step[2] for step in steps]
    return (
        answer not in visited and target not in visited and (target != source or source == answer)
    )
