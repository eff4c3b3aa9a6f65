"""DeepWalk, node2vec and RDF2Vec: skip-gram over random walks that are generated on demand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kgfast import ops
from kgfast.config import BaseSettings, define_setting
from kgfast.errors import KgfastError
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_embedding.neighbour_mixing import mix_neighbours_
from kgfast.models.node_model import NodeEmbedder
from kgfast.ops.core.memory import allocate_huge_pages
from kgfast.ops.skipgram import MAX_NEGATIVES, MAX_WINDOW
from kgfast.ops.walks import MAX_BIAS, MIN_BIAS
from kgfast.runtime import create_progress_bar

# Tokens in one batch of walks, per thread or per GPU.
_BATCH_TOKEN_COUNTS = {"cpu": 2**17, "cuda": 2**24}


@dataclass(frozen=True)
class WalkSettings(BaseSettings):
    """Hyperparameters, described in docs/embedding.md. The defaults are the customary ones."""

    dim: int = define_setting(128, ge=1, lt=65536)
    walks: int = define_setting(10, ge=1)
    length: int = define_setting(80, ge=2, lt=2**20)
    p: float = define_setting(1.0, ge=MIN_BIAS, lt=MAX_BIAS)
    q: float = define_setting(1.0, ge=MIN_BIAS, lt=MAX_BIAS)
    metapath: str = define_setting("")
    window: int = define_setting(10, ge=1, lt=MAX_WINDOW + 1)
    negatives: int = define_setting(5, ge=1, lt=MAX_NEGATIVES + 1)
    reuse: int = define_setting(2, ge=1, lt=MAX_NEGATIVES + 1)
    noise_power: float = define_setting(0.75, lt=2)
    epochs: int = define_setting(1, ge=1)
    lr: float = define_setting(0.035, ge=1e-12)
    final_lr_share: float = define_setting(0.0, lt=1.000001)
    init: float = define_setting(1.0, ge=1e-6)
    mix: float = define_setting(0.0, lt=1000)


class WalkCorpus:
    """`settings.walks` rounds of one walk from each node, in a new order each round.

    Args:
        graph: the graph to walk.
        settings: the walks' length, p and q.
        seed: decides the walks and their order.
        relation_token_count: if positive, the number of directed relations, and walks include a
            token for each relation that they traverse.
        metapath: the directed relation ids that steps follow in turn.
    """

    def __init__(
        self,
        graph: ops.Graph,
        settings: WalkSettings,
        seed: int,
        relation_token_count: int = 0,
        metapath: Sequence[int] = (),
    ) -> None:
        self.graph, self.settings, self.seed = graph, settings, seed
        self.vocabulary_size, self.device = graph.nodes + relation_token_count, graph.offsets.device
        is_biased = (settings.p, settings.q) != (1, 1)
        self._walk_options: dict[str, Any] = {
            "metapath": metapath,
            "with_relations": relation_token_count > 0,
            "tables": ops.walk_tables(graph, biased=is_biased, metapath=bool(metapath)),
        }

    def generate_walks(self, round_index: int) -> Iterator[Tensor]:
        """Yields one round in batches of token ids, [walk_count, token_count], padded with -1."""
        settings, node_count = self.settings, self.graph.nodes
        generator = torch.Generator().manual_seed(hash((self.seed, round_index)) % 2**63)
        starts = torch.randperm(node_count, generator=generator, dtype=torch.int32).to(self.device)
        thread_count = torch.get_num_threads() if starts.is_cpu else 1
        batch_size = max(1, _BATCH_TOKEN_COUNTS[self.device.type] * thread_count // settings.length)
        for offset in range(0, node_count, batch_size):
            yield ops.random_walk(
                self.graph, starts[offset : offset + batch_size], settings.length,
                p=settings.p, q=settings.q, seed=self.seed,
                first=round_index * node_count + offset, **self._walk_options,
            )  # fmt: skip

    def count_tokens(self) -> Tensor:
        """Returns token frequencies in the first round, [vocabulary_size], to sample negatives."""
        counts = torch.zeros(self.vocabulary_size + 1, dtype=torch.int64, device=self.device)
        for walks in self.generate_walks(0):
            tokens = walks.add_(1).view(-1)
            counts.index_add_(0, tokens, counts.new_ones(1).expand(len(tokens)))
        return counts[1:]


class SkipGramEmbedder(NodeEmbedder):
    """Skip-gram with negative sampling on a `WalkCorpus`.

    The default recipes were selected by cross-validation, as docs/embedding.md describes.
    """

    has_relation_tokens = False
    default_settings = WalkSettings(window=5, mix=2.0)
    paper_settings = WalkSettings(reuse=1, final_lr_share=0.15, init=6.0)

    @classmethod
    def get_recipes(cls, context: NetworkContext) -> dict[str, WalkSettings]:
        return {"default": cls.default_settings, "paper": cls.paper_settings}

    def create_corpus(self, context: NetworkContext, seed: int) -> WalkCorpus:
        """Returns the walks to train on. The corpus keeps no reference to `context`."""
        relations = context.network.relations
        if self.has_relation_tokens and relations is None:
            raise KgfastError("rdf2vec needs relations, and this graph has none. Try deepwalk.")
        metapath = _parse_metapath(self.settings.metapath, context)
        is_typed = self.has_relation_tokens or bool(metapath)
        graph = context.build_adjacency(inverses=is_typed)
        graph = graph if is_typed else graph._replace(relations=None)
        relation_token_count = 2 * len(relations or ()) if self.has_relation_tokens else 0
        return WalkCorpus(graph, self.settings, seed, relation_token_count, metapath)

    def fit(self, corpus: WalkCorpus, progress: bool) -> bool:
        """Trains `embeddings` on `corpus`, and returns whether training ran to its end.

        A KeyboardInterrupt during the first round propagates. A later one stops training early.
        """
        settings, node_count, seed = corpus.settings, corpus.graph.nodes, corpus.seed
        noise = ops.alias_table(corpus.count_tokens().float().pow_(settings.noise_power))
        shape, bound = (corpus.vocabulary_size, settings.dim), settings.init / settings.dim
        inputs, outputs = (allocate_huge_pages(shape, torch.float32, corpus.device) for _ in (0, 1))
        generator = torch.Generator(corpus.device).manual_seed(seed)
        inputs.uniform_(-bound, bound, generator=generator)
        outputs.zero_()
        round_count, walk_count, is_finished = settings.epochs * settings.walks, 0, True
        total = round_count * node_count
        decay = (1 - settings.final_lr_share) / total
        try:
            with create_progress_bar(progress) as bar:
                task = bar.add_task("training", total=total)
                for round_index in range(round_count):
                    for walks in corpus.generate_walks(round_index % settings.walks):
                        ops.skipgram(
                            inputs, outputs, walks, noise, window=settings.window,
                            negatives=settings.negatives, reuse=settings.reuse,
                            lr=settings.lr * (1 - decay * walk_count),
                            last_lr=settings.lr * (1 - decay * (walk_count + len(walks))),
                            seed=seed, first=walk_count,
                        )  # fmt: skip
                        walk_count += len(walks)
                        bar.advance(task, len(walks))
        except KeyboardInterrupt:
            if walk_count < node_count:
                raise
            is_finished = False
        if not all(abs(float(extreme)) < 1e4 for extreme in inputs.aminmax()):
            raise KgfastError("Training diverged. Try a lower lr.")
        # A token was trained if it differs from its initial value, which the seed reproduces.
        outputs.uniform_(-bound, bound, generator=generator.manual_seed(seed))
        embeddings, workspace = inputs[:node_count], outputs[:node_count]
        is_trained = workspace.sub_(embeddings).norm(dim=1) > 0
        if settings.mix and is_trained.any():
            mix_neighbours_(embeddings, workspace, corpus.graph, is_trained, settings.mix)
        self.set_embeddings(embeddings, is_trained)
        return is_finished


class DeepWalk(SkipGramEmbedder):
    """First-order walks, uniform or in proportion to edge weights."""

    @classmethod
    def finalize_settings(
        cls, settings: WalkSettings, overrides: Mapping[str, Any], context: NetworkContext
    ) -> WalkSettings:
        if (settings.p, settings.q) != (1, 1):
            raise KgfastError("deepwalk's walks are uniform. For p and q, use the model node2vec.")
        return settings


class Node2Vec(SkipGramEmbedder):
    """Second-order walks, with the return parameter p and the in-out parameter q."""

    default_settings = replace(SkipGramEmbedder.default_settings, p=4.0, q=0.5)
    paper_settings = replace(SkipGramEmbedder.paper_settings, p=0.25, q=0.25)


class RDF2Vec(SkipGramEmbedder):
    """Walks with a relation token between consecutive nodes, so that a step is two tokens."""

    has_relation_tokens = True
    default_settings = replace(SkipGramEmbedder.default_settings, length=40, window=10)


def _parse_metapath(metapath: str, context: NetworkContext) -> list[int]:
    """Returns the directed relation ids of comma-separated relation names."""
    if not metapath:
        return []
    if (relations := context.network.relations) is None:
        raise KgfastError("A metapath needs relations, and this graph has none.")
    steps = list(map(relations.resolve_directed, metapath.split(",")))
    if context.directed and max(steps) >= len(relations):
        inverse_name = relations.get_directed_name(max(steps))
        raise KgfastError(f"The metapath has {inverse_name}, so pass `directed=False`.")
    return steps
