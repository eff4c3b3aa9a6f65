"""The relational graph attention layer (Busbridge et al. 2019)."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgfast.nn.initialization import create_glorot_parameter
from kgfast.nn.plan_cache import PlanCache
from kgfast.ops.core import checks
from kgfast.ops.internal.edge_attention import EdgePattern, compute_group_softmax
from kgfast.ops.internal.relation_weights import multiply_by_relation
from kgfast.ops.relational_plan import MessageGroups, group_edges

_MODES = ("additive-self-attention", "multiplicative-self-attention")
_MECHANISMS = ("across-relation", "within-relation")
_MODS = (None, "additive", "scaled", "f-additive", "f-scaled")


class _AttentionPlan(NamedTuple):
    sources: MessageGroups
    targets: MessageGroups
    target_nodes: Tensor
    pattern: EdgePattern


def _create_plan(
    edge_index: Tensor, edge_type: Tensor, node_count: int, relation_count: int, target_count: int
) -> _AttentionPlan:
    edge_index = checks.to_int64("edge_index", edge_index, edge_index, 2, None)
    edge_type = checks.to_int64("edge_type", edge_type, edge_index, edge_index.shape[1])
    checks.check_range("edge_type", edge_type, relation_count)
    sources, targets = (
        group_edges(
            edge_type, checks.check_range("edge_index", nodes, count), relation_count, count
        )
        for nodes, count in zip(edge_index, (node_count, target_count), strict=True)
    )
    shape = target_count, len(sources.nodes)
    pattern = EdgePattern.from_edges(edge_index[1], sources.of_edges, shape)
    return _AttentionPlan(sources, targets, edge_index[1], pattern)


class RGATConv(nn.Module):
    """The R-GAT layer, with the arguments, state dict and results of PyG's `RGATConv`.

    Args:
        in_channels, out_channels: the input width, and each head's output width.
        num_relations: the number of relations.
        num_bases: if given, each relation's matrix is a combination of this many bases.
        num_blocks: if given, each relation's matrix is block-diagonal, with this many blocks.
        mod: how the output keeps the number of neighbours: None, "additive", "scaled",
            "f-additive" or "f-scaled".
        attention_mechanism: whether the softmax runs "across-relation" or "within-relation".
        attention_mode: "additive-self-attention" or "multiplicative-self-attention".
        heads: the number of attention heads.
        dim: the number of attention coefficients per head, for the multiplicative mode.
        concat: whether the heads are concatenated, or averaged.
        negative_slope: of the additive mode's leaky ReLU.
        dropout: the dropout rate of the attention coefficients.
        edge_dim: the width of `edge_attr`, if there is one.
        bias: whether to add a learned bias.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_relations: int,
        num_bases: int | None = None,
        num_blocks: int | None = None,
        mod: str | None = None,
        attention_mechanism: str = "across-relation",
        attention_mode: str = "additive-self-attention",
        heads: int = 1,
        dim: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        for name, value, choices in (
            ("mod", mod, _MODS),
            ("attention_mechanism", attention_mechanism, _MECHANISMS),
            ("attention_mode", attention_mode, _MODES),
        ):
            checks.require(value in choices, f"{name} must be in {list(choices)}, not {value!r}")
        self._is_additive = attention_mode == _MODES[0]
        checks.require(dim == 1 or not self._is_additive, f"{_MODES[0]} needs dim=1, not {dim}")
        checks.require(not (mod and dropout), "dropout needs mod=None")
        checks.require(not (num_bases and num_blocks), "give num_bases or num_blocks, not both")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.num_relations, self.num_bases, self.num_blocks = num_relations, num_bases, num_blocks
        self.mod, self.attention_mechanism = mod, attention_mechanism
        self.heads, self.dim, self.concat = heads, dim, concat
        self.negative_slope, self.dropout, self._plans = negative_slope, dropout, PlanCache()
        width = heads * out_channels
        self.q, self.k = (create_glorot_parameter(width, heads * dim) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(dim * (width if concat else out_channels)))
        if not bias:
            self.register_parameter("bias", None)
        self.lin_edge = nn.Linear(edge_dim, width, bias=False) if edge_dim else None
        self.e = create_glorot_parameter(width, heads * dim) if edge_dim else None
        if num_bases:
            self.att = create_glorot_parameter(num_relations, num_bases)
            self.basis = create_glorot_parameter(num_bases, in_channels, width)
        elif num_blocks:
            is_divisible = in_channels % num_blocks == width % num_blocks == 0
            checks.require(is_divisible, "num_blocks must divide the input and output widths")
            block = in_channels // num_blocks, width // num_blocks
            self.weight = create_glorot_parameter(num_relations, num_blocks, *block)
        else:
            self.weight = create_glorot_parameter(num_relations, in_channels, width)
        # Only the mods "additive" and "scaled" use these.
        self.w, self.l1 = (nn.Parameter(torch.ones(*x, out_channels)) for x in ((), (1,)))
        self.b1, self.b2 = (nn.Parameter(torch.zeros(1, out_channels)) for _ in range(2))
        self.l2 = nn.Parameter(torch.full((out_channels, out_channels), 1 / out_channels))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Reinitializes every parameter."""
        constants = {"bias": 0, "b1": 0, "b2": 0, "w": 1, "l1": 1, "l2": 1 / self.out_channels}
        for name, weight in self.named_parameters():
            if name in constants:
                weight.fill_(constants[name])
            else:
                weight.copy_(create_glorot_parameter(*weight.shape))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_type: Tensor,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Applies the layer. It keeps its plan while the edges stay the same.

        Args:
            x: [nodes, in_channels]
            edge_index: [2, edges] of sources and targets.
            edge_type: [edges]
            edge_attr: [edges, edge_dim], or a row per relation.
            size: the numbers of sources and of targets, where the targets are the first nodes.
            return_attention_weights: if not None, the attention is returned too.

        Returns:
            [targets, heads * dim * out_channels], without the factor `heads` unless `concat`. With
            `return_attention_weights`, that and (`edge_index`, [edges, heads * dim]).
        """
        target_count = len(x) if size is None else size[1]
        checks.require(target_count <= len(x), f"size has more targets than x has rows, {len(x)}")
        plan = self._plans.get_plan(
            _create_plan, edge_index, edge_type, len(x), self.num_relations, target_count
        )
        weight, coefficients = self._get_weights()
        sources, targets = (x.index_select(0, pairs.nodes) for pairs in plan[:2])
        messages = multiply_by_relation(plan.sources.bounds, sources, weight, coefficients)
        queries = multiply_by_relation(plan.targets.bounds, targets, weight @ self.q, coefficients)
        attention = self._compute_attention(plan, queries, messages @ self.k, edge_type, edge_attr)
        head_messages = messages.split(self.out_channels, 1)
        columns = [
            self._aggregate(plan, values, head_messages[index // self.dim])
            for index, values in enumerate(attention)
        ]
        out = columns[0] if len(columns) == 1 else torch.cat(columns, 1)
        out = out if self.concat else out.unflatten(1, (self.heads, -1)).mean(1)
        out = (out if self.bias is None else out + self.bias).to(self.q.dtype)
        if return_attention_weights is None:
            return out
        return out, (edge_index, torch.stack(attention, 1))

    def _get_weights(self) -> tuple[Tensor, Tensor | None]:
        """Returns full matrices, for each relation or each basis, and the bases' coefficients."""
        if self.num_bases:
            return self.basis, self.att
        if self.num_blocks:
            identity = torch.eye(self.num_blocks).to(self.weight)
            blocks = torch.einsum("rbio,bc->rbico", self.weight, identity)
            return blocks.reshape(self.num_relations, self.in_channels, -1), None
        return self.weight, None

    def _compute_attention(
        self,
        plan: _AttentionPlan,
        queries: Tensor,
        keys: Tensor,
        edge_type: Tensor,
        edge_attr: Tensor | None,
    ) -> list[Tensor]:
        """Returns [edges] coefficients for each column of `queries` and `keys`.

        Columns are separate because torch indexes vectors several times as fast as narrow matrices.
        """
        edge_terms = None
        if edge_attr is not None:
            if self.lin_edge is None:
                raise ValueError("edge_attr needs a layer with edge_dim")
            edge_terms = self.lin_edge(edge_attr.view(len(edge_attr), -1)) @ self.e
            edge_terms = edge_terms if len(edge_terms) == len(edge_type) else edge_terms[edge_type]
        groups = plan.target_nodes, len(plan.pattern.row_offsets) - 1
        if self.attention_mechanism == "within-relation":
            groups = plan.targets.of_edges, len(queries)
        combine, attention = torch.add if self._is_additive else torch.mul, []
        for index, (query, key) in enumerate(zip(queries.T, keys.T, strict=True)):
            logits = combine(
                query.index_select(0, plan.targets.of_edges),
                key.index_select(0, plan.sources.of_edges),
            )
            logits = logits if edge_terms is None else combine(logits, edge_terms[:, index])
            logits = F.leaky_relu(logits, self.negative_slope) if self._is_additive else logits
            attention.append(compute_group_softmax(logits, *groups))
        return attention

    def _aggregate(self, plan: _AttentionPlan, attention: Tensor, messages: Tensor) -> Tensor:
        if self.mod == "f-additive":
            attention = torch.where(attention > 0, attention + 1, attention)
        out = plan.pattern.multiply(F.dropout(attention, self.dropout, self.training), messages)
        if self.mod == "additive":
            return out + self.w * plan.pattern.multiply(torch.ones_like(attention), messages)
        degrees = plan.pattern.row_offsets.diff()[:, None].float()
        if self.mod == "scaled":
            return out * ((degrees * self.l1 + self.b1).relu() @ self.l2 + self.b2)
        return out * degrees if self.mod == "f-scaled" else out
