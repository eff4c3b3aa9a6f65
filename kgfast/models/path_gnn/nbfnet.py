"""NBFNet (Zhu et al. 2021), which scores entities by messages from the query's entity."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from kgfast import ops
from kgfast.data.rows import Ids
from kgfast.data.statistics import GraphStatistics
from kgfast.models.base import GradientModel, Walk
from kgfast.models.batch import Batch
from kgfast.models.context import GraphContext
from kgfast.models.path_gnn import losses
from kgfast.models.path_gnn.profiles import ProfileEncoder, RelationProfiles
from kgfast.models.path_gnn.settings import NBFNetSettings, create_recipes
from kgfast.models.path_gnn.walk_search import find_best_walks
from kgfast.models.score_functions import DenseScoreFunction
from kgfast.nn.nbfnet import NBFNetConv
from kgfast.nn.query_graph import FrontierIndex, QueryGraph

# The most floats in one tensor of states. In inference on a CPU, it stays in cache.
_MAX_TRAINING_SIZES = {"cpu": 2**25, "cuda": 2**28}
_INFERENCE_SIZES = {"cpu": 2**21, "cuda": 2**27}
_DROPOUT_SAMPLE_COUNT = 5


class _Features(NamedTuple):
    """A graph's profiles with their first-layer sums, and the candidates' rows of `table`."""

    profiles: RelationProfiles
    sums: Tensor
    table: Tensor
    node_rows: Tensor


class NBFNet(GradientModel):
    """A path GNN. No weight belongs to an entity, so it scores any graph with its relations."""

    settings: NBFNetSettings
    settings_class = NBFNetSettings
    capabilities = frozenset({"inductive", "walks"})
    supports_cuda_graph = False  # the number of reached nodes differs at each step

    def __init__(self, entities: int, relations: int, settings: NBFNetSettings) -> None:
        super().__init__(entities, relations, settings)
        dim, limits = settings.dim, (settings.max_nodes, settings.max_edges)
        self.queries = nn.Parameter(torch.empty(2 * relations, dim).uniform_(-(3**0.5), 3**0.5))
        query_rank = min(dim, settings.query_rank)
        # The source always sends, so the first layer has no limits.
        layer_limits = [(0, 0)] + [limits] * (settings.layers - 1)
        self.layers = nn.ModuleList(
            NBFNetConv(dim, relations, query_rank, settings.aggr, *pair) for pair in layer_limits
        )
        self.readout = nn.Linear(settings.score_hidden or dim, 1)
        self.score_layer = (
            nn.Linear(2 * dim, settings.score_hidden) if settings.score_hidden else None
        )
        self.encoder = ProfileEncoder(2 * relations, dim) if settings.profiles else None
        if settings.profiles:
            self.prior_queries = nn.Parameter(torch.zeros(2 * relations, dim))
            # The weights of a node's log count of a query's answers, and of having any.
            self.count_weights = nn.Parameter(torch.tensor([0.5, 2.0]).repeat(2 * relations, 1))
            self.prior_layers = nn.Sequential(
                nn.Linear(2 * dim, 4 * dim), nn.ReLU(), nn.Linear(4 * dim, dim)
            )
        self.parameter_roles = {
            name: "relation"
            if name.endswith(("queries", "relations", "count_weights"))
            else "shared"
            for name in self.state_dict()
        }

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, NBFNetSettings]:
        return create_recipes(statistics)

    def transfer(self, entity_ids: Ids, entity_count: int) -> Self:
        model = copy.deepcopy(self)
        model.entity_count = entity_count
        return model

    @property
    def _row_size(self) -> int:
        """The floats in a layer's input for one reached node: PNA has 12 aggregates."""
        return self.settings.dim * (13 if self.settings.aggr == "pna" else 1)

    def _get_max_row_count(self, context: GraphContext) -> int:
        """Returns about the most nodes that one query can reach."""
        edge_count = self.settings.layers * self.settings.max_edges
        return min(context.entity_count, edge_count or context.entity_count)

    def _get_plan(self, context: GraphContext) -> ops.Graph:
        return context.get_propagation_plan(self.queries.device)

    def _get_profiles(
        self, context: GraphContext, dropout: float = 0.0, seed: int = 0
    ) -> RelationProfiles:
        plan = self._get_plan(context)
        return context.get_cached(
            (RelationProfiles, plan.offsets.device, dropout, seed),
            lambda: RelationProfiles(plan, 2 * self.relation_count, dropout, seed),
        )

    def _compute_features(self, context: GraphContext, seed: int | None = None) -> _Features | None:
        """With the `seed` of a training batch, some candidates lose an edge, as its answers do.

        Otherwise a profile that occurs only when an edge is hidden would identify the answer, and
        in another graph every node with that profile would be ranked first.
        """
        if self.encoder is None:
            return None
        profiles = candidates = self._get_profiles(context)
        sums = candidate_sums = self.encoder.project_profiles(profiles)
        if seed is not None and (dropout := self.settings.profile_dropout):
            candidates = self._get_profiles(context, dropout, seed % _DROPOUT_SAMPLE_COUNT)
            candidate_sums = self.encoder.project_profiles(candidates)
        return _Features(profiles, sums, self.encoder(candidate_sums), candidates.node_rows)

    def _compute_scores(
        self,
        graph: QueryGraph,
        relations: Tensor,
        features: _Features | None,
        edge_weights: Sequence[Tensor] = (),
    ) -> losses.PathScores:
        """Scores the tails of `relations` [queries]. `edge_weights` are for attribution."""
        queries = self.queries.index_select(0, relations)
        states = None
        for depth, layer in enumerate(self.layers):
            weights = edge_weights[depth] if edge_weights else None
            states = layer(graph, queries, states, weights, detaches_scale=weights is not None)
        assert states is not None
        index, values = FrontierIndex(graph, states.frontier), states.values
        if self.score_layer is not None:
            values = self.score_layer(torch.cat([values, queries[index.queries]], 1)).relu()
        scores = values @ self.readout.weight[0] + self.readout.bias
        priors = None if features is None else self._compute_priors(graph, relations, features)
        return losses.PathScores(index, scores, priors, (len(queries), graph.plan.nodes))

    def _compute_priors(self, graph: QueryGraph, relations: Tensor, features: _Features) -> Tensor:
        """Returns [queries, nodes]: how well each node's profile fits the relation and source."""
        (profiles, sums, table, node_rows), encoder = features, self.encoder
        assert encoder is not None
        sources = encoder(encoder.project_nodes(profiles, sums, graph.sources, graph.hidden_edges))
        queries = self.queries.index_select(0, relations)
        prior_queries = self.prior_layers(torch.cat([queries, sources], 1))
        prior_queries = prior_queries + self.prior_queries.index_select(0, relations)
        priors = (prior_queries @ table.T).gather(1, node_rows.expand(len(queries), -1))
        if graph.hidden is not None:  # the answer's profile must not count the hidden edge
            answers = graph.hidden[:, 2]
            visible = encoder(encoder.project_nodes(profiles, sums, answers, graph.hidden_edges))
            priors.scatter_(1, answers[:, None], (prior_queries * visible).sum(1, keepdim=True))
        inverses = (relations + self.relation_count) % (2 * self.relation_count)
        counts = profiles.count_edges(inverses, graph.hidden_edges)
        log_weights, biases = self.count_weights.index_select(0, relations).split(1, 1)
        log_counts, has_answers = counts.clamp(min=1).log_(), counts.sign()
        return priors.addcmul(log_weights, log_counts).addcmul_(biases, has_answers)

    def _create_training_queries(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns [rows, 3] queries with their answers, and the triples to hide from them.

        Every other row asks for the head. With hide=either, half of the rows hide the whole pair.
        """
        heads, relations, tails = batch.triples
        numbers = torch.arange(len(heads), device=heads.device) + batch.seed
        inverses = torch.stack([tails, relations + self.relation_count, heads])
        queries = torch.where(numbers % 2 == 0, batch.triples, inverses).T
        hidden = queries.clone()
        if self.settings.hide != "fact":
            hidden[:, 1].masked_fill_((numbers % 4 < 2) | (self.settings.hide == "pair"), -1)
        return queries, hidden

    def _compute_losses(
        self, context: GraphContext, seed: int, queries: Tensor, hidden: Tensor, samples: float = 0
    ) -> Tensor:
        """Returns [queries]. With `samples`, the scores' gradient is sampled."""
        sources, relations, answers = queries.T
        graph = QueryGraph(self._get_plan(context), self.relation_count, sources, hidden)
        scores = self._compute_scores(graph, relations, self._compute_features(context, seed))
        if samples:
            scores.values.register_hook(partial(losses.sample_gradient, samples=samples))
        rows, edge_relations, targets = graph.find_outgoing_edges(sources)
        is_known = (edge_relations == relations[rows]) & (targets != answers[rows])
        known = rows[is_known], targets[is_known]
        if self.settings.negatives:
            return losses.compute_adversarial_losses(
                scores, answers, known, self.settings.negatives
            )
        return losses.compute_softmax_losses(scores, answers, known)

    def compute_loss(self, batch: Batch, context: GraphContext) -> Tensor:
        """Returns the mean loss of one query per triple, which cannot use that triple."""
        queries, hidden = self._create_training_queries(batch)
        return self._compute_losses(context, int(batch.seed), queries, hidden).mean()

    @torch.enable_grad()
    def accumulate_gradients(self, batch: Batch, context: GraphContext) -> Tensor:
        """Splits a batch whose states might not fit in memory. Returns the loss."""
        settings, (queries, hidden) = self.settings, self._create_training_queries(batch)
        max_size = _MAX_TRAINING_SIZES[queries.device.type]
        chunk_size = max(1, max_size // (self._get_max_row_count(context) * self._row_size))
        samples = settings.samples * len(queries) if queries.is_cpu else 0
        seed, total = int(batch.seed), self.queries.new_zeros(())
        for chunk in zip(queries.split(chunk_size), hidden.split(chunk_size), strict=True):
            loss = self._compute_losses(context, seed, *chunk, samples).sum() / len(queries)
            loss.backward()
            total += loss.detach()
        return total

    def before_step(self) -> None:
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.parameters(), self.settings.clip, foreach=True)

    def create_score_function(self, context: GraphContext) -> DenseScoreFunction:
        plan, features = self._get_plan(context), self._compute_features(context)
        max_row_count = _INFERENCE_SIZES[plan.offsets.device.type] // self._row_size
        min_size = max(torch.get_num_threads(), max_row_count // self._get_max_row_count(context))

        def compute_scores(entities: Tensor, relation: int) -> Tensor:
            chunks, first, size = [], 0, min_size
            while first < len(entities):
                graph = QueryGraph(plan, self.relation_count, entities[first : first + size])
                scores = self._compute_scores(
                    graph, torch.full_like(graph.sources, relation), features
                )
                chunks.append(_raise_known_answers(scores.to_dense(), graph, relation))
                fitting_size = max_row_count * size // len(scores.values)
                first += size
                size = max(min_size, min(8 * size, fitting_size))
            return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

        return DenseScoreFunction(compute_scores, context.entity_count, plan.offsets.device)

    @torch.no_grad()
    def decompose_score(
        self, context: GraphContext, entity: int, relation: int, answer: int, score: float
    ) -> dict[str, float]:
        if (features := self._compute_features(context)) is None:
            return {"paths": score}
        sources, relations = self.queries.new_tensor([[entity], [relation]], dtype=torch.int64)
        graph = QueryGraph(self._get_plan(context), self.relation_count, sources)
        priors = self._compute_priors(graph, relations, features)
        return {"paths": score - float(priors[0, answer]), "profile": float(priors[0, answer])}

    @torch.enable_grad()
    def find_walks(
        self, context: GraphContext, query: Ids, count: int, is_hidden: bool
    ) -> list[Walk]:
        plan = self._get_plan(context)
        triple = torch.tensor(query[None], device=plan.offsets.device)
        graph = QueryGraph(plan, self.relation_count, triple[:, 0], triple if is_hidden else None)
        weights = (
            torch.ones_like(plan.neighbours, dtype=torch.float32)
            if plan.weights is None
            else plan.weights
        )
        layer_weights = [weights.detach().requires_grad_() for _ in self.layers]
        scores = self._compute_scores(
            graph, triple[:, 1], self._compute_features(context), layer_weights
        )
        score = scores.values[scores.reached.find_rows(triple[:, 2])[1]].sum()
        importances = (weights * gradient for gradient in torch.autograd.grad(score, layer_weights))
        return find_best_walks(plan, importances, int(query[0]), int(query[2]), count)


def _raise_known_answers(scores: Tensor, graph: QueryGraph, relation: int) -> Tensor:
    """Gives the graph's own triples the query's best score: training never scores them."""
    rows, relations, targets = graph.find_outgoing_edges(graph.sources)
    rows, targets = rows[relations == relation], targets[relations == relation]
    if len(rows):
        scores[rows, targets] = -torch.inf
        scores[rows, targets] = scores.amax(1).clamp_(min=0)[rows] + 1
    return scores
