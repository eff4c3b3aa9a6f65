"""Random walks: uniform, weighted, with node2vec's bias, or along a cycle of relations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.memory import allocate_huge_pages
from kgfast.ops.core.registry import allocate_layout, define_op, get_backend, join_seed, split_seed
from kgfast.ops.graph import GRAPH_SCHEMA, Graph

# Within this range, no bias or ratio of biases overflows.
MIN_BIAS, MAX_BIAS = 1e-12, 1e12


class WalkTables(NamedTuple):
    """The result of `walk_tables`. A table that the walks do not need is empty.

    Attributes:
        aliases: [edges], each node's alias table, for weighted graphs.
        marks: [edges], a Bloom filter of each node's neighbours, for biased walks.
        peaks: [nodes, 2], each node's total weight, and that total over its heaviest neighbour's.
        grouped_neighbours, grouped_weights, grouped_relations: [edges], each node's edges sorted by
            relation, for metapaths.
    """

    aliases: Tensor
    marks: Tensor
    peaks: Tensor
    grouped_neighbours: Tensor
    grouped_weights: Tensor
    grouped_relations: Tensor


def walk_tables(graph: Graph, *, biased: bool = False, metapath: bool = False) -> WalkTables:
    """Precomputes tables of 2 to 22 bytes per edge, once for many calls of `random_walk`.

    Args:
        graph: the graph.
        biased: whether the walks will have `p` or `q` other than 1.
        metapath: whether the walks will follow a metapath.

    Returns:
        The value for `random_walk`'s `tables`.
    """
    return WalkTables(*torch.ops.kgfast.walk_tables(*graph, biased, metapath))


def random_walk(
    graph: Graph,
    starts: Tensor,
    length: int,
    *,
    p: float = 1.0,
    q: float = 1.0,
    metapath: Sequence[int] = (),
    with_relations: bool = False,
    seed: int | Tensor | None = None,
    first: int = 0,
    tables: WalkTables | None = None,
) -> Tensor:
    """Samples one random walk from each start node.

    Args:
        graph: the graph. If it has weights, edges are drawn in proportion to them.
        starts: [walks], node ids.
        length: the number of nodes in a walk.
        p, q: node2vec's return and in-out parameters. They need each node's neighbours in
            ascending order, as `Graph.from_edges` leaves them.
        metapath: step i takes only edges of the relation `metapath[i % len(metapath)]`.
        with_relations: puts `nodes + relation` between each two nodes, as RDF2Vec reads them.
        seed: an integer or a one-element tensor. By default torch's generator draws it.
        first: the index of the first walk. A walk depends on its start, its index and the seed.
        tables: the result of `walk_tables` for this graph and kind of walk. Only sizes are checked.

    Returns:
        Int32 [walks, length], or [walks, 2 * length - 1] with relations. A walk that reaches a node
        with no edge to take is padded with -1.
    """
    seed, seed_tensor = split_seed(seed)
    return torch.ops.kgfast.random_walk(
        *graph,
        starts,
        length,
        p,
        q,
        list(metapath),
        with_relations,
        seed,
        first,
        list(tables or ()),
        seed_tensor,
    )


def alias_table(weights: Tensor) -> Tensor:
    """Builds Walker's alias table, for sampling an index in proportion to its weight.

    Args:
        weights: [count], finite and not negative.

    Returns:
        Int64 [count], as `skipgram` takes for `noise`.
    """
    count = weights.shape[0]
    one_node = torch.tensor([0, count], device=weights.device)
    return walk_tables(Graph(one_node, one_node.new_zeros(count, dtype=torch.int32), weights))[0]


def _get_table_layout(
    graph: Graph, biased: bool, metapath: bool
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    nodes, edges = graph.nodes, graph.neighbours.shape[0]
    is_weighted = graph.weights is not None
    return [
        ((edges if is_weighted else 0,), torch.int64),
        ((edges if biased else 0,), torch.int16),
        ((nodes if biased else 0, 2), torch.float64),
        ((edges if metapath else 0,), torch.int32),
        ((edges if metapath and is_weighted else 0,), torch.float32),
        ((edges if metapath else 0,), torch.int32),
    ]


def _create_tables(graph: Graph, biased: bool, metapath: bool) -> WalkTables:
    device, backend = graph.offsets.device, get_backend(graph.offsets)
    layout = _get_table_layout(graph, biased, metapath)
    tables = WalkTables(*(allocate_huge_pages(*table, device).zero_() for table in layout))
    if metapath:
        if graph.relations is None:
            raise ValueError("a metapath needs the graph's relations")
        relations = checks.check_range("relations", graph.relations, checks.MAX_NODE_COUNT)
        order = (graph.get_sources() * 2**32 + relations).argsort(stable=True)
        for values, grouped in zip(graph[1:], tables[3:], strict=True):
            if values is not None:
                torch.index_select(values, 0, order, out=grouped)
    if graph.weights is not None:
        sampled_edges = (
            Graph(graph.offsets, *tables[3:]) if metapath else graph._replace(relations=None)
        )
        backend.kernels.fill_aliases(sampled_edges, tables.aliases)
    if biased:
        backend.kernels.fill_bias_tables(graph, tables.marks, tables.peaks)
    backend.check_faults()
    return tables


def _random_walk(
    graph: Graph,
    starts: Tensor,
    length: int,
    p: float,
    q: float,
    metapath: Sequence[int],
    with_relations: bool,
    seed: int,
    first: int,
    tables: Sequence[Tensor],
    seed_tensor: Tensor | None = None,
) -> Tensor:
    graph, offsets = graph.validate(), graph.offsets
    starts = checks.to_int64("starts", starts, offsets, None)
    checks.require(length >= 1, f"length must be at least 1, not {length}")
    is_in_range = MIN_BIAS <= p <= MAX_BIAS and MIN_BIAS <= q <= MAX_BIAS
    checks.require(is_in_range, f"p and q must lie in [{MIN_BIAS}, {MAX_BIAS:g}], not {p} and {q}")
    checks.require(
        graph.relations is not None or not with_relations,
        "with_relations needs the graph's relations",
    )
    if metapath:
        checks.check_range("metapath", torch.tensor(metapath), checks.MAX_NODE_COUNT)
    biased, grouped = (p, q) != (1, 1), bool(metapath)
    all_tables = WalkTables(*tables) if tables else _create_tables(graph, biased, grouped)
    kernel_tables = []
    for table, (shape, dtype) in zip(
        all_tables, _get_table_layout(graph, biased, grouped), strict=True
    ):
        matches = (table.shape, table.dtype, table.device) == (shape, dtype, offsets.device)
        checks.require(
            matches or not shape[0], "tables were made for another graph or kind of walk"
        )
        kernel_tables.append(table.contiguous() if shape[0] else None)
    aliases, marks, peaks, grouped_neighbours, grouped_weights, grouped_relations = kernel_tables
    checks.require(
        grouped or not len(all_tables.grouped_neighbours), "tables were made for a metapath"
    )
    sampled_edges = (
        (graph.offsets, grouped_neighbours, grouped_weights, grouped_relations)
        if grouped
        else graph
    )
    has_return_outlier = not grouped and p < min(1, q)
    metapath_ids = torch.tensor(metapath, device=offsets.device) if grouped else None
    width = 2 * length - 1 if with_relations else length
    walks = allocate_huge_pages((len(starts), width), torch.int32, offsets.device)
    backend = get_backend(offsets)
    backend.kernels.random_walk(
        sampled_edges,
        (aliases, graph.neighbours, marks, peaks if has_return_outlier else None),
        (p, q, metapath_ids, with_relations, join_seed(seed, seed_tensor), first),
        starts,
        walks,
    )
    backend.check_faults()
    return walks


def _fake_random_walk(
    graph: Graph,
    starts: Tensor,
    length: int,
    p: float,
    q: float,
    metapath: Sequence[int],
    with_relations: bool,
    *_: object,
) -> Tensor:
    width = 2 * length - 1 if with_relations else length
    return starts.new_empty((starts.shape[0], width), dtype=torch.int32)


define_op(
    f"walk_tables({GRAPH_SCHEMA}, bool biased, bool metapath) -> ({', '.join(['Tensor'] * 6)})",
    lambda graph, biased, metapath: _create_tables(graph.validate(), biased, metapath),
    lambda graph, biased, metapath: allocate_layout(
        graph.offsets, _get_table_layout(graph, biased, metapath)
    ),
    groups=(Graph,),
)
define_op(
    f"random_walk({GRAPH_SCHEMA}, Tensor starts, int length, float p, float q, int[] metapath,"
    " bool with_relations, SymInt seed, SymInt first, Tensor[] tables,"
    " Tensor? seed_tensor=None) -> Tensor",
    _random_walk,
    _fake_random_walk,
    groups=(Graph,),
)
