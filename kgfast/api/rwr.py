"""`rwr`: personalized PageRank, also known as random walk with restart."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from kgfast import ops
from kgfast.data.attributes.weights import parse_weights
from kgfast.data.loading import load_network_dataset
from kgfast.data.names import Names, to_string_array
from kgfast.data.readers.options import ReadOptions
from kgfast.data.records import create_records
from kgfast.data.rows import isin_keys
from kgfast.errors import KgfastError, check_count
from kgfast.inference.seed_sets import resolve_seed_sets
from kgfast.models.network_context import NetworkContext
from kgfast.ops.rwr import MIN_RESTART
from kgfast.runtime import resolve_device, use_threads

log = logging.getLogger("kgfast")


def rwr(
    graph: Any,
    seeds: Any = None,
    *,
    sets: Any = None,
    restart: float = 0.15,
    top: int = 10,
    directed: bool | None = None,
    weighted: bool | None = None,
    relation_weights: Mapping[str, float | str] | None = None,
    type: str | None = None,
    types: Any = None,
    exclude_seeds: bool = False,
    tolerance: float = 1e-6,
    local: bool = False,
    names: Any = None,
    read: ReadOptions | None = None,
    threads: int | None = None,
    device: str | torch.device = "cpu",
) -> list[dict[str, Any]]:
    """Ranks entities by personalized PageRank. With neither `seeds` nor `sets`, by PageRank.

    Args:
        graph, weighted, names, read: as `load_network` takes them.
        seeds: a name or NetworkX node, or several that make one set.
        sets: many sets at once: a mapping from each set's name to its seeds, or a file or table
            of (set, seed) or of single seeds.
        restart, tolerance, local: as `kgfast.ops.rwr` takes them.
        top: the number of entities to list per set.
        directed: by default, what the input states, or else False.
        relation_weights: edge weight factors by relation. The default is 1, and 0 removes one.
        type: lists only entities that have this type in `types`, by default a `types` file beside
            the graph. Walks still pass through all entities.
        exclude_seeds: omits each set's own seeds from its rows.
        threads, device: where the scores are computed.

    Returns:
        Rows of "entity" and "score", best first. With `sets`, each row also has its "set".
    """
    if seeds is not None and sets is not None:
        raise KgfastError("Give either `seeds` or `sets`, not both.")
    if seeds is None and sets is None and (exclude_seeds or local):
        raise KgfastError("`exclude_seeds` and `local` need `seeds`.")
    check_count("top", top)
    for name, value, minimum in ("restart", restart, MIN_RESTART), ("tolerance", tolerance, 1e-12):
        if not minimum <= value <= 1:
            raise KgfastError(f"`{name}` must be from {minimum} to 1, not {value}.")
    device = resolve_device(device)
    dataset = load_network_dataset(graph, read, weighted, names=names, types=types)
    network, nodes, type_mask = dataset.graph, dataset.entities, None
    context = NetworkContext.with_shared_cache(network, device, network.is_directed(directed))
    set_names, seed_sets = resolve_seed_sets(nodes, seeds, sets, dataset.options, graph)
    if type is not None:
        if (entity_types := dataset.get_types()) is None:
            raise KgfastError("`type` needs rdf:type, a types.tsv beside the graph, or `types`.")
        type_mask = entity_types.create_mask(type, len(nodes))
    factors = _parse_relation_weights(network.relations, relation_weights)
    seed_ids, offsets = seed_sets
    extra_count = int(np.diff(offsets).max()) if exclude_seeds else 0

    def to_tensor(array: np.ndarray | None) -> Any:
        return None if array is None else torch.from_numpy(array).to(device)

    with use_threads(threads):
        result = ops.rwr(
            context.get_adjacency(), to_tensor(seed_ids), to_tensor(offsets),
            plan=context.get_rwr_plan() if factors is None and not local else (),
            relation_weights=to_tensor(factors), restart=restart, tolerance=tolerance,
            top=min(top + extra_count, len(nodes)), allowed=to_tensor(type_mask), local=local,
        )  # fmt: skip
    if local:
        log.info("The local scores lack up to %.2g of their total of 1.", result.errors.max())
    top_ids = result.ids.cpu().numpy()
    is_listed = top_ids >= 0
    if exclude_seeds:
        seed_keys = seed_sets.get_row_ids() << 32 | seed_ids
        is_listed &= ~isin_keys(np.arange(len(top_ids))[:, None] << 32 | top_ids, seed_keys)
        is_listed &= is_listed.cumsum(1) <= top
    if count := int((~is_listed.any(1)).sum()):
        log.warning("For %d set(s) of seeds, no walk reaches an entity that may be listed.", count)
    columns = nodes.get_list_columns("entity", top_ids[is_listed])
    if set_names is not None:
        columns = {"set": set_names.take(is_listed.nonzero()[0]).to_pylist()} | columns
    return create_records(columns | {"score": result.scores.cpu().numpy()[is_listed].tolist()})


def _parse_relation_weights(
    relations: Names | None, weights: Mapping[str, Any] | None
) -> np.ndarray | None:
    """Returns a factor for each relation, or None without `weights`."""
    if not weights:
        return None
    if relations is None:
        raise KgfastError("`relation_weights` needs relations, and this graph has none.")
    factors, names = np.ones(len(relations), np.float32), list(weights)
    texts = to_string_array([str(weight).strip() for weight in weights.values()])
    values = parse_weights(texts.dictionary_encode(), names.__getitem__)
    factors[list(map(relations.resolve_suffix, names))] = values
    return factors
