"""Typed wrappers of `torch.ops.kgfast.*`. Importing this package registers the ops.

Each module here holds an op's wrapper, schema, argument checks, fake kernel and autograd formula.
Its kernels are in csrc/, and their signatures in backends/kernels.py.
"""

import torch

from kgfast.ops.backends.cuda import check_indices
from kgfast.ops.cross_entropy import linear_cross_entropy
from kgfast.ops.description_pool import description_pool
from kgfast.ops.graph import Graph
from kgfast.ops.internal.recurrent_layers import RecurrentWeights
from kgfast.ops.internal.training_losses import NO_TARGET
from kgfast.ops.margin import Corruptions, MarginRules, margin_gradients, margin_steps_
from kgfast.ops.optimizer import optimizer_step_
from kgfast.ops.path_learning import find_paths, path_examples
from kgfast.ops.paths import (
    PathGraph,
    PathQueries,
    PathWalks,
    add_path_scores_,
    path_graph,
    path_walk,
)
from kgfast.ops.propagation import (
    Frontier,
    Messages,
    propagation_plan,
    relational_propagate,
    select_senders,
)
from kgfast.ops.ranking import filtered_rank, top_k
from kgfast.ops.relational import relational_aggregate
from kgfast.ops.relational_plan import RelationalPlan, relational_plan
from kgfast.ops.rwr import Related, rwr, rwr_plan
from kgfast.ops.skipgram import skipgram
from kgfast.ops.sparse import Sparse
from kgfast.ops.ssme import ssme_backward_, ssme_loss, ssme_query
from kgfast.ops.ssme_network import Regularisation, SSMEWeights
from kgfast.ops.walks import WalkTables, alias_table, random_walk, walk_tables

# These hold only tensors and numbers, so `torch.load` may load them under `weights_only`.
torch.serialization.add_safe_globals(
    [
        *(Graph, WalkTables, Related, RelationalPlan, Sparse, PathGraph, PathQueries, PathWalks),
        *(
            SSMEWeights,
            RecurrentWeights,
            Regularisation,
            Corruptions,
            MarginRules,
            Frontier,
            Messages,
        ),
    ]
)

__all__ = [
    "NO_TARGET",
    "Corruptions",
    "Frontier",
    "Graph",
    "MarginRules",
    "Messages",
    "PathGraph",
    "PathQueries",
    "PathWalks",
    "RecurrentWeights",
    "Regularisation",
    "Related",
    "RelationalPlan",
    "SSMEWeights",
    "WalkTables",
    "add_path_scores_",
    "alias_table",
    "check_indices",
    "description_pool",
    "filtered_rank",
    "find_paths",
    "linear_cross_entropy",
    "margin_gradients",
    "margin_steps_",
    "optimizer_step_",
    "path_examples",
    "path_graph",
    "path_walk",
    "propagation_plan",
    "random_walk",
    "relational_aggregate",
    "relational_plan",
    "relational_propagate",
    "rwr",
    "rwr_plan",
    "select_senders",
    "skipgram",
    "ssme_backward_",
    "ssme_loss",
    "ssme_query",
    "top_k",
    "walk_tables",
]
