"""The cache in which a layer keeps the plan of its last graph."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Plan = TypeVar("Plan")


class PlanCache:
    """Caches the last plan. Arguments are compared by value, so in-place changes are detected."""

    def __init__(self) -> None:
        self._arguments: list[Any] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PlanCache, ()  # a copied or saved layer starts without a plan

    def get_plan(self, create: Callable[..., Plan], *arguments: Any) -> Plan:
        """Returns `create(*arguments)`, and calls it only if the arguments have changed."""
        if not self._arguments or not all(map(_are_equal, arguments, self._arguments)):
            # A plan made during inference may later be used for training.
            with torch.inference_mode(False):
                copies = [x.detach().clone() if isinstance(x, Tensor) else x for x in arguments]
                self._plan = create(*copies)
            self._arguments = copies
        return self._plan


def _are_equal(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return type(a) is type(b) and a == b
    if (a.device, a.layout, a.shape) != (b.device, b.layout, b.shape):
        return False
    parts = (Tensor.crow_indices, Tensor.col_indices, Tensor.values)
    return all(torch.equal(part(a), part(b)) for part in parts) if a.is_sparse_csr else a.equal(b)
