"""The hyperparameters of `nbfnet`, and their defaults for a graph."""

import math
from dataclasses import dataclass, replace

from kgfast.config import GradientSettings, SearchRange, define_setting
from kgfast.data.statistics import GraphStatistics
from kgfast.errors import KgfastError

_UNUSED_NAMES = (
    "tails_per_row", "label_smoothing", "shared_negatives", "batches_per_step", "row_lr",
    "fast_products", "relation_weight", "relation_share",
)  # fmt: skip
# A default run's training queries times the floats in each one's states: a few core-minutes.
_DEFAULT_WORK = 1.4e10
# Profiles score every entity for each query, so their cost follows the whole graph.
_MAX_PROFILED_ENTITY_COUNT = 500_000


@dataclass(frozen=True)
class NBFNetSettings(GradientSettings):
    """docs/path_gnn.md describes each one."""

    layers: int = define_setting(6, ge=1, lt=33)
    aggr: str = define_setting("sum", choices=("sum", "pna"))
    query_rank: int = define_setting(0)
    max_nodes: int = define_setting(0, lt=2**31, search=SearchRange("factor", 3))
    max_edges: int = define_setting(0, lt=2**31)
    profiles: bool = define_setting(False)
    profile_dropout: float = define_setting(0.0, lt=1)
    score_hidden: int = define_setting(0, lt=65536)
    queries: int = define_setting(0)
    hide: str = define_setting("fact", choices=("fact", "pair", "either"))
    negatives: int = define_setting(0, lt=2**20)
    clip: float = define_setting(0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.aggr == "pna" and (self.max_nodes or self.max_edges or self.profiles):
            raise KgfastError(
                "aggr=pna gives every node a state from the start, so it needs max_nodes=0, "
                "max_edges=0 and profiles=false."
            )

    @property
    def scores_all_entities(self) -> bool:
        return False

    @property
    def max_epoch_size(self) -> int | None:
        return self.queries or None

    @property
    def unused_names(self) -> tuple[str, ...]:
        return _UNUSED_NAMES


def create_recipes(statistics: GraphStatistics) -> dict[str, NBFNetSettings]:
    """Returns the recipes "default", "large" and "paper"."""
    hide = "pair" if statistics.has_only_new_valid_pairs else "fact"
    paper = NBFNetSettings(
        dim=32, aggr="pna", query_rank=32 * (hide == "pair"), score_hidden=64, negatives=32,
        optimizer="adam", lr=0.005, epochs=20, batch_size=256, hide=hide, relation_weight=0.0,
    )  # fmt: skip
    common = NBFNetSettings(
        profiles=statistics.entity_count <= _MAX_PROFILED_ENTITY_COUNT, clip=1.0, samples=10.0,
        hide="either" if statistics.is_own_split else hide, optimizer="adam", schedule="linear",
        valid_triples=1000, relation_weight=0.0, profile_dropout=0.2,
    )  # fmt: skip
    degree = _compute_mean_degree(statistics)
    is_dense = degree > 25
    # A random graph of this degree reaches all its nodes in about this many steps.
    diameter = math.log(max(2, statistics.entity_count)) / math.log(degree)
    default = replace(
        common,
        dim=16 if is_dense else 32,
        layers=min(6, max(3, round(diameter + 0.75))),
        query_rank=4,
        max_nodes=min(2000, max(300, round(100 * degree))),
        # In a large graph most edges reach a new node, which costs far more than the edge.
        max_edges=min(100_000, max(15_000, 1_500_000_000 // max(1, statistics.entity_count))),
        batch_size=8 if is_dense else 16,
        lr=0.01,
    )
    large = replace(
        default,
        dim=32,
        layers=default.layers + 1,
        query_rank=8,
        max_nodes=min(2000, 2 * default.max_nodes),
        batch_size=16,
        lr=0.007,
    )
    return {
        "default": _choose_duration(default, statistics, 1),
        "large": _choose_duration(large, statistics, 10),
        "paper": paper,
    }


def _compute_mean_degree(statistics: GraphStatistics) -> float:
    return max(2.0, 2 * statistics.triple_count / max(1, statistics.entity_count))


def _choose_duration(
    settings: NBFNetSettings, statistics: GraphStatistics, work_factor: int
) -> NBFNetSettings:
    """Sets the epochs and their queries, for at most `work_factor` times `_DEFAULT_WORK`."""
    sender_edge_count = 2 * settings.max_nodes * _compute_mean_degree(statistics)
    row_count = max(1, min(statistics.entity_count, settings.max_edges, sender_edge_count))
    query_work = (settings.layers - 1) * row_count * settings.dim
    useful_count = 800 * statistics.triple_count ** (1 / 3) * work_factor**0.5
    query_count = max(1, min(work_factor * _DEFAULT_WORK / query_work, useful_count))
    epoch_size = max(1, min(statistics.triple_count, round(query_count / 4)))
    epochs = round(query_count / epoch_size)
    return replace(settings, queries=epoch_size, epochs=epochs, validate_every=(epochs + 1) // 2)
