"""The input of node classification and node embedding models."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kgfast import ops
from kgfast.data.attributes.labels import Labels
from kgfast.data.network import Network
from kgfast.errors import KgfastError

Value = TypeVar("Value")

_shared_caches: WeakKeyDictionary[Network, dict[Hashable, Any]] = WeakKeyDictionary()


@dataclass
class NetworkContext:
    """The counterpart of `GraphContext` for a `Network`: a graph with cached derived structures.

    Attributes:
        network: the nodes and edges.
        device: where derived structures are stored.
        directed: whether edges are traversed only from source to target.
        features: dense or CSR text features, [node_count, feature_count].
        labels: the training labels of a node classifier.
        cache: derived structures. Copies made by `dataclasses.replace` share it, so they must
            keep `network`.
    """

    network: Network
    device: torch.device
    directed: bool = False
    features: Tensor | None = None
    labels: Labels | None = None
    cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def with_shared_cache(cls, network: Network, device: torch.device, directed: bool) -> Self:
        """Returns a context whose cache lives as long as `network`, for repeated queries."""
        return cls(network, device, directed, cache=_shared_caches.setdefault(network, {}))

    def get_cached(self, name: str, create: Callable[[], Value]) -> Value:
        """Returns the structure called `name`, calling `create` on the first request."""
        key = name, self.device, self.directed
        if key not in self.cache:
            self.cache[key] = create()
        return self.cache[key]

    def build_adjacency(self, inverses: bool = False) -> ops.Graph:
        """Returns the CSR graph, uncached. With `inverses`, reversed edges get own relations."""
        arrays = self.network.build_adjacency(self.directed, inverses)
        if len(arrays.neighbours) == 0:
            raise KgfastError("Every edge has the weight 0.")
        tensors = (array if array is None else torch.from_numpy(array) for array in arrays)
        return ops.Graph._make(tensors).to(self.device)

    def get_adjacency(self) -> ops.Graph:
        """Returns the cached CSR graph, without inverse relations."""
        return self.get_cached("adjacency", self.build_adjacency)

    def get_rwr_plan(self) -> Sequence[Tensor]:
        """Returns the cached `ops.rwr_plan` of `get_adjacency()`."""
        return self.get_cached("rwr_plan", lambda: ops.rwr_plan(self.get_adjacency()))
