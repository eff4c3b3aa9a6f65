"""R-GCN message passing: the sum over r, and over j in N(i, r), of x_j W_r / |N(i, r)|."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.registry import define_differentiable
from kgfast.ops.internal.relation_weights import mix_basis_rows, multiply_by_relation
from kgfast.ops.relational_plan import RelationalPlan
from kgfast.ops.sparse import Sparse


def relational_aggregate(
    plan: RelationalPlan,
    x: Tensor | None,
    weight: Tensor,
    coefficients: Tensor | None = None,
    *,
    text_plan: RelationalPlan | None = None,
    text: Tensor | None = None,
    text_weight: Tensor | None = None,
) -> Tensor:
    """Sums the messages of an R-GCN layer, without a matrix per edge.

    Args:
        plan: from `relational_plan`.
        x: [sources, width] for a dense plan, and otherwise None.
        weight: [relations, width, out]; the width of identity inputs is the number of sources.
            With `coefficients` [relations, bases], it is [bases, width, out]. A dense plan also
            takes diagonal blocks, [relations, blocks, width / blocks, out / blocks], and the others
            take only the rows in use, [len(plan.keys), out].
        coefficients: [relations, bases], for the basis decomposition.
        text_plan, text, text_weight: the `plan`, `x` and `weight` of DR-GCN's description term,
            which is added to the result. Its plan's `aggr` decides whether it is averaged.

    Returns:
        [targets, out], float32, with derivatives of every order for each floating-point argument.
    """
    text_tensors = [] if text_plan is None else text_plan.tensors()
    return torch.ops.kgfast.relational_aggregate(
        plan.tensors(), plan.relations, x, weight, coefficients, text_tensors, text, text_weight
    )


def _relational_aggregate(
    plan: Sequence[Tensor],
    relations: int,
    x: Tensor | None,
    weight: Tensor,
    coefficients: Tensor | None,
    text_plan: Sequence[Tensor],
    text: Tensor | None,
    text_weight: Tensor | None,
) -> Tensor:
    checks.require(bool(text_plan) == (text_weight is not None), "text_weight needs text_plan")
    out = _compute_term(plan, relations, x, weight, coefficients)
    if text_weight is None:
        return out
    text_term = _compute_term(text_plan, relations, text, text_weight, None)
    checks.check_shape("the description term", text_term, out, tuple(out.shape))
    return out + text_term


def _compute_term(
    plan: Sequence[Tensor],
    relations: int,
    x: Tensor | None,
    weight: Tensor,
    coefficients: Tensor | None,
) -> Tensor:
    checks.require(len(plan) == 14, "plan must come from relational_plan")
    scatter, gather, bounds, keys = Sparse(*plan[:6]), Sparse(*plan[6:12]), *plan[12:]
    checks.require(
        (x is None) == (keys is not None),
        "x is required for a dense plan, and must be None for the others",
    )
    if x is not None:
        sums = gather.multiply(x)
        if weight.dim() != 4:
            return scatter.multiply(multiply_by_relation(bounds, sums, weight, coefficients))
        blocks = zip(sums.unflatten(1, weight.shape[1:3]).unbind(1), weight.unbind(1), strict=True)
        return scatter.multiply(
            torch.cat([multiply_by_relation(bounds, *block, coefficients) for block in blocks], 1)
        )
    if coefficients is not None:
        rows = mix_basis_rows(bounds, (keys % relations).int(), weight, coefficients)
    elif weight.dim() == 2:
        rows = weight
    else:
        width = bounds.shape[0] - 1
        checks.check_shape("weight", weight, bounds, (relations, width, None))
        rows = weight.flatten(0, 1).index_select(0, keys % relations * width + keys // relations)
    return scatter.multiply(rows if gather.rows is None else gather.multiply(rows))


define_differentiable(
    "relational_aggregate(Tensor?[] plan, int relations, Tensor? x, Tensor weight,"
    " Tensor? coefficients, Tensor?[] text_plan, Tensor? text, Tensor? text_weight) -> Tensor",
    _relational_aggregate,
)
