"""Relational graph convolution layers."""

from typing import Any

import torch
from torch import Tensor, nn

from kgfast import ops
from kgfast.nn.initialization import create_glorot_parameter
from kgfast.nn.plan_cache import PlanCache
from kgfast.ops.core.checks import check_range, require
from kgfast.ops.relational_plan import AGGREGATIONS

Features = Tensor | tuple[Tensor | None, Tensor] | None
PlanPair = tuple[ops.RelationalPlan, ops.RelationalPlan]


def _create_plan(*arguments: Any) -> ops.RelationalPlan:
    """Takes the arguments of `ops.relational_plan`, all by position."""
    *positional, aggr, wanted = arguments
    return ops.relational_plan(*positional, aggr=aggr, wanted=wanted)


def _require_edge_type(edge_type: Tensor | None) -> Tensor:
    if edge_type is None:
        raise ValueError("edge_type is required unless edge_index is a plan")
    return edge_type


class RGCNConv(nn.Module):
    """The R-GCN layer, with the arguments, state dict and results of PyG's `RGCNConv`.

    Args:
        in_channels: the input width, or a pair of widths for sources and targets. For identity
            inputs it is the number of nodes.
        out_channels: the output width.
        num_relations: the number of relations.
        num_bases: if given, each relation's matrix is a combination of this many bases.
        num_blocks: if given, each relation's matrix is block-diagonal, with this many blocks.
        aggr: "mean", "sum" (or "add"), "sqrt" or "max", within each relation.
        root_weight: whether to add a projection of each node's own input.
        is_sorted: accepted and ignored, since no edge order is needed.
        bias: whether to add a learned bias.
        flow: "source_to_target" or "target_to_source".
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        num_relations: int,
        num_bases: int | None = None,
        num_blocks: int | None = None,
        aggr: str = "mean",
        root_weight: bool = True,
        is_sorted: bool = False,
        bias: bool = True,
        flow: str = "source_to_target",
    ) -> None:
        super().__init__()
        width, root_width = (in_channels,) * 2 if isinstance(in_channels, int) else in_channels
        require(not (num_bases and num_blocks), "give num_bases or num_blocks, not both")
        require(aggr in AGGREGATIONS, f"aggr must be in {list(AGGREGATIONS)}, not {aggr!r}")
        require(flow in ("source_to_target", "target_to_source"), f"flow cannot be {flow!r}")
        shape: tuple[int, ...] = (num_bases or num_relations, width, out_channels)
        if num_blocks:
            is_divisible = width % num_blocks == out_channels % num_blocks == 0
            require(is_divisible, "num_blocks must divide in_channels and out_channels")
            shape = (num_relations, num_blocks, width // num_blocks, out_channels // num_blocks)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.num_relations, self.num_bases, self.num_blocks = num_relations, num_bases, num_blocks
        self.aggr, self.flow, self._width, self._plans = aggr, flow, width, PlanCache()
        self.weight = create_glorot_parameter(*shape)
        self.comp = create_glorot_parameter(num_relations, num_bases) if num_bases else None
        self.root = create_glorot_parameter(root_width, out_channels) if root_weight else None
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Reinitializes the weights (Glorot uniform) and zeroes the bias."""
        for weight in self.parameters():
            weight.copy_(
                create_glorot_parameter(*weight.shape)
            ) if weight.dim() > 1 else weight.zero_()

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, num_relations={self.num_relations}"

    def create_plan(
        self, x: Features, edge_index: Tensor, edge_type: Tensor, wanted: Tensor | None = None
    ) -> ops.RelationalPlan:
        """Prepares a graph for `forward`.

        Args:
            x, edge_index, edge_type, wanted: as in `forward`.

        Returns:
            A plan to pass as `edge_index`. It is valid for any `x` of this shape; if `x` holds ids,
            only for these ids.
        """
        sources, targets = self._split_inputs(x)
        edges, is_dense = self._orient_edges(edge_index), sources.is_floating_point()
        if not is_dense and x is not None:
            edges = torch.stack(
                [sources[check_range("edge_index", edges[0], len(sources))], edges[1]]
            )
        nodes = (len(sources) if is_dense else self._width, len(targets))
        kind = "dense" if is_dense else "identity"
        return self._plans.get_plan(
            _create_plan, edges, edge_type, nodes, self.num_relations, kind, self.aggr, wanted
        )

    def forward(
        self,
        x: Features,
        edge_index: Tensor | ops.RelationalPlan,
        edge_type: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """Applies the layer.

        Args:
            x: [nodes, in_channels]; None or [nodes] of ids for identity inputs; or a pair of those
                for sources and targets.
            edge_index: [2, edges]; or a plan from `create_plan` or `ops.relational_plan`. With a
                plan, the layer compiles without a graph break, and exports.
            edge_type: [edges]; a plan needs none.
            wanted: [outputs], distinct nodes to compute; edges into other nodes are dropped. With a
                plan, the nodes that it was made for.

        Returns:
            [nodes, out_channels], or [outputs, out_channels] with `wanted`.
        """
        if isinstance(edge_index, Tensor):
            edge_index = self.create_plan(x, edge_index, _require_edge_type(edge_type), wanted)
        return self._convolve(x, edge_index, wanted)

    def _orient_edges(self, edge_index: Tensor) -> Tensor:
        return edge_index if self.flow == "source_to_target" else edge_index.flip(0)

    def _split_inputs(self, x: Features) -> tuple[Tensor, Tensor]:
        sources, targets = x if isinstance(x, tuple) else (x, None)
        if sources is None:
            sources = torch.arange(self._width, device=self.weight.device)
        return sources, sources if targets is None else targets

    def _convolve(
        self, x: Features, plan: ops.RelationalPlan, wanted: Tensor | None, **text: Any
    ) -> Tensor:
        require(plan.relations == self.num_relations, "the plan has another num_relations")
        sources, targets = self._split_inputs(x)
        features = sources if sources.is_floating_point() else None
        out = ops.relational_aggregate(plan, features, self.weight, self.comp, **text)
        row_count = (targets if wanted is None else wanted).shape[0]
        require(out.shape[0] == row_count, "the plan was made for other target nodes")
        if self.root is not None:
            root_inputs = targets if wanted is None else targets[wanted]
            out = out + (
                root_inputs @ self.root
                if root_inputs.is_floating_point()
                else self.root.index_select(0, root_inputs)
            )
        return (out if self.bias is None else out + self.bias).to(self.weight.dtype)


class DRGCNConv(RGCNConv):
    """R-GCN plus a per-relation projection of each neighbour's text features.

    Args:
        in_channels, out_channels, num_relations: as in `RGCNConv`.
        text_channels: the width of the text features.
        text_aggr: `aggr` for the text term. "sum" gives the paper's formula.
        **options: other arguments of `RGCNConv`. With `root_weight`, a node's own text is
            projected too.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_relations: int,
        text_channels: int,
        text_aggr: str = "mean",
        **options: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, num_relations, **options)
        self.text_aggr, self._text_plans = text_aggr, PlanCache()
        self.text_weight = create_glorot_parameter(num_relations, text_channels, out_channels)
        self.text_root = (
            None if self.root is None else create_glorot_parameter(text_channels, out_channels)
        )

    def create_plans(
        self,
        x: Tensor | None,
        edge_index: Tensor,
        edge_type: Tensor,
        text: Tensor,
        wanted: Tensor | None = None,
    ) -> PlanPair:
        """Prepares a graph for `forward`.

        Args:
            x, edge_index, edge_type, text, wanted: as in `forward`.

        Returns:
            The plans for `x` and for `text`, to pass as `edge_index`. Sparse text is stored in its
            plan.
        """
        inputs = "dense" if text.layout == torch.strided else text.to_sparse_csr()
        edges, relation_count = self._orient_edges(edge_index), self.num_relations
        text_plan = self._text_plans.get_plan(
            _create_plan,
            edges,
            edge_type,
            len(text),
            relation_count,
            inputs,
            self.text_aggr,
            wanted,
        )
        return self.create_plan(x, edge_index, edge_type, wanted), text_plan

    def forward(  # type: ignore[override]
        self,
        x: Tensor | None,
        edge_index: Tensor | PlanPair,
        edge_type: Tensor | None = None,
        text: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """Applies the layer.

        Args:
            x: [nodes, in_channels]; or None or [nodes] of ids, for identity inputs.
            edge_index: [2, edges], or the pair from `create_plans`.
            edge_type, wanted: as in `RGCNConv.forward`.
            text: [nodes, text_channels]: dense, or sparse and then without a gradient.

        Returns:
            [nodes, out_channels], or [outputs, out_channels] with `wanted`.
        """
        require(not isinstance(x, tuple), "DRGCNConv takes one set of nodes, not a pair")
        if text is None:
            raise ValueError("DRGCNConv needs text")
        if isinstance(edge_index, Tensor):
            edge_type = _require_edge_type(edge_type)
            plan, text_plan = self.create_plans(x, edge_index, edge_type, text, wanted)
        else:
            require(len(edge_index) == 2, "DRGCNConv needs the pair of plans from create_plans")
            plan, text_plan = edge_index
        term = {"text_plan": text_plan, "text": text if text.layout == torch.strided else None}
        out = self._convolve(x, plan, wanted, text_weight=self.text_weight, **term)
        if self.text_root is None:
            return out
        root_term = text @ self.text_root
        return out + (root_term if wanted is None else root_term[wanted])
