"""R-GCN layers for training, on plans that are built once."""

import torch
from torch import Tensor, nn

from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification.gcn_layers import (
    Aggregation,
    GCNSettings,
    Layer,
    count_edge_types,
    get_incoming_edges,
)
from kgfast.ops.core.memory import allocate_huge_pages
from kgfast.ops.relational_plan import (
    RelationalPlan,
    WeightedEdges,
    create_dense_plan,
    create_identity_plan,
    create_sparse_plan,
    normalize_edge_weights,
)


class PrunedGCN:
    """The `PrunedNetwork` of R-GCN and DR-GCN.

    Args:
        context: the graph and features.
        node_ids: the labelled nodes, [n].
        class_count: the width of the last layer.
        settings: decides the layers' shapes and aggregations.
    """

    def __init__(
        self, context: NetworkContext, node_ids: Tensor, class_count: int, settings: GCNSettings
    ) -> None:
        self._context, self._type_count = context, count_edge_types(context)
        self.keyed_weights: set[Tensor] = set()
        self._fan_sums: dict[Tensor, int] = {}
        self._planned_layers: list[tuple[Layer, RelationalPlan, RelationalPlan | None]] = []
        for index in reversed(range(settings.layers)):
            width = class_count if index == settings.layers - 1 else settings.dim
            incoming, row_count = get_incoming_edges(context, node_ids), len(node_ids)
            edges, hidden = (
                normalize_edge_weights(incoming, row_count, self._type_count, settings.aggr),
                None,
            )
            if index:
                node_ids, sources = edges.sources.unique(return_inverse=True)
                edges = edges._replace(sources=sources)
                hidden = torch.empty(len(node_ids), settings.dim, device="meta")
            nodes, plan = self._create_aggregation(edges, row_count, hidden, width, settings.bases)
            text = text_plan = None
            if (features := context.features) is not None:
                edges = normalize_edge_weights(
                    incoming, row_count, self._type_count, settings.text_aggr
                )
                text, text_plan = self._create_aggregation(edges, row_count, features, width, 0)
            layer = Layer(nodes, text, self._allocate_tensor(width))
            self._planned_layers.insert(0, (layer, plan, text_plan))
        self.layers = nn.ModuleList(layer for layer, _, _ in self._planned_layers)

    def _allocate_tensor(self, *shape: int) -> Tensor:
        return allocate_huge_pages(shape, torch.float32, self._context.device)

    def _create_aggregation(
        self, edges: WeightedEdges, row_count: int, x: Tensor | None, width: int, basis_count: int
    ) -> tuple[Aggregation, RelationalPlan]:
        """Returns an uninitialized aggregation of `x` (None for one-hot features), and its plan."""
        type_count = self._type_count
        input_width = len(self._context.network.nodes) if x is None else x.shape[1]
        shape: tuple[int, ...]
        if x is not None and not x.is_sparse_csr:
            plan = create_dense_plan(edges, row_count, type_count, len(x))
            keys, shape = edges.rows.new_empty(0), (basis_count or type_count, input_width, width)
        elif basis_count:
            keys, sources = edges.sources.unique(return_inverse=True)
            edges, shape = edges._replace(sources=sources), (len(keys), basis_count, width)
            plan = create_identity_plan(edges, row_count, type_count, len(keys))
        else:
            plan = (
                create_identity_plan(edges, row_count, type_count, 0)
                if x is None
                else create_sparse_plan(edges, row_count, type_count, x)
            )
            assert plan.keys is not None
            keys, shape = plan.keys, (len(plan.keys), width)
        aggregation = Aggregation(
            keys,
            self._allocate_tensor(*shape),
            edges.relations.bincount(minlength=type_count) > 0,
            self._allocate_tensor(type_count, basis_count) if basis_count else None,
        )
        if len(shape) == 2:
            self.keyed_weights.add(aggregation.weight)
        # Glorot initialization uses the fans of the unpruned matrices.
        self._fan_sums[aggregation.weight] = input_width + width
        if aggregation.coefficients is not None:
            self._fan_sums[aggregation.coefficients] = type_count + basis_count
        return aggregation, plan

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight in self.layers.parameters():
            bound = (6 / self._fan_sums[weight]) ** 0.5 if weight in self._fan_sums else 0
            weight.copy_((weight if weight.is_cpu else weight.cpu()).uniform_(-bound, bound))

    def compute_logits(self, settings: GCNSettings) -> Tensor:
        output = None
        for layer, plan, text_plan in self._planned_layers:
            output = layer.nodes(plan, None if output is None else output.relu()) + layer.bias
            if layer.text is not None:
                output = output.add(
                    layer.text(text_plan, self._context.features), alpha=settings.text_scale
                )
        assert output is not None
        return output
