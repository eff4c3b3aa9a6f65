"""kgfast's default link predictors in plain PyTorch, on kgfast's own batches."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.peers.scores import has_fast_bfloat16, use_mixed_precision
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import Names
from kgfast.data.statistics import GraphStatistics
from kgfast.models import Batch, ConvE, get_model_spec
from kgfast.training.gradient.samplers import create_batch_sampler

CPU = torch.device("cpu")


def _complex_product(a: Tensor, b: Tensor) -> Tensor:
    (x, y), (u, v) = a.chunk(2, 1), b.chunk(2, 1)
    return torch.cat([x * u - y * v, x * v + y * u], 1)


def _summed_loss(scores: Tensor, answers: Tensor) -> Tensor:
    return -(scores.log_softmax(1).gather(1, answers.clamp(min=0)) * (answers >= 0)).sum()


class _Rnn(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.input, self.output = nn.Linear(dim, hidden), nn.Linear(hidden, dim, bias=False)
        self.recurrent = nn.Linear(hidden, hidden, bias=False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        state = (self.input(second) + self.recurrent(self.input(first).relu())).relu()
        return self.output(F.dropout(state, 0.2))


class Plain(nn.Module):
    """Each model's entity loss, relation loss and the entities' N3."""

    def __init__(self, model: str, entities: int, relations: int, settings, words: Tensor | None):
        super().__init__()
        self.model, self.settings, self.words, dim = model, settings, words, settings.dim
        self.entities = nn.Embedding(entities, dim, sparse=settings.shared_negatives > 0)
        self.relations = nn.Embedding(2 * relations, dim)
        if model == "conve":
            conve = ConvE(1, 1, settings)
            self.encoder, self.picture = conve.encoder, conve._picture
        if model == "ssme":
            self.rnns = nn.ModuleList(_Rnn(dim, settings.hidden) for _ in range(2))
        if words is not None:
            self.text = nn.EmbeddingBag(int(words.max()) + 1, dim)
        for table in (self.entities, self.relations):
            nn.init.normal_(table.weight, std=0.01)

    def candidates(self, ids: Tensor | None = None) -> Tensor:
        own = self.entities.weight if ids is None else self.entities(ids)
        if self.words is None:
            return own
        return torch.cat([own, self.text(self.words if ids is None else self.words[ids])], 1)

    def query(self, entity: Tensor, relation: Tensor) -> Tensor:
        x, r = self.candidates(entity), self.relations(relation)
        if self.model == "conve":
            return self.encoder(torch.cat([x, r], 1).unflatten(1, self.picture))
        if self.model.endswith("transe"):
            return F.dropout(x + r.repeat(1, x.shape[1] // r.shape[1]), self.settings.dropout)
        if self.model == "distmult":
            return x * r
        if self.model == "complex":
            return _complex_product(x, r)
        return self.rnns[0](x, r) + _complex_product(x, r)

    def relation_loss(self, triples: Tensor) -> Tensor:
        heads, tails = self.entities(triples[::2])
        query = heads * tails if self.model == "distmult" else _complex_product(heads, tails)
        if self.model == "ssme":
            query = query + self.rnns[1](heads, tails)
        return F.cross_entropy(query @ self.relations.weight.chunk(2)[0].T, triples[1])

    def forward(self, batch: Batch, summed: Callable[..., Tensor]) -> Tensor:
        query, negatives = self.query(batch.entity, batch.relation), batch.negative_samples
        vectors, answers = self.candidates(negatives.ids), batch.answers
        bias = negatives.correction
        if negatives.ids is not None:
            answers = torch.arange(len(query))[:, None]
        if self.model.endswith("transe"):
            bias = vectors.square().sum(1) / -2 + (0 if bias is None else bias)
        is_given = answers >= 0
        loss = summed(F.linear(query, vectors, bias), answers)
        if n3 := self.settings.n3:
            used = self.entities(torch.cat([batch.entity, batch.answers[is_given]]))
            loss = loss + n3 * used.abs().pow(3).sum()
        loss = loss / is_given.sum()
        if weight := self.settings.relation_weight:
            loss = loss + weight * self.relation_loss(
                batch.triples[:, :: 1 if negatives.ids is None else 2]
            )
        return loss


def prepare_training(
    model: str, triples: np.ndarray, entities: int, relations: int, text: Path, names: pd.Index
) -> tuple[Plain, list[Callable[[], None]], int]:
    """The network, eager and compiled ways to train it on a batch, and the batches in an epoch."""
    settings, words = (
        get_model_spec(model).model_class.get_recipes(
            GraphStatistics(entities, relations, len(triples), 0)
        )["default"],
        None,
    )
    if model == "text-transe":
        texts = pd.read_csv(text, sep="\t", index_col=0).text[names]
        words = torch.tensor(texts.str.split().explode().factorize()[0]).view(entities, -1)
    graph = KnowledgeGraph(
        Names.from_range("entity", entities), Names.from_range("relation", relations), triples
    )
    network, batches = (
        Plain(model, entities, relations, settings, words),
        create_batch_sampler(graph, settings, 0, CPU),
    )
    optimizer = torch.optim.Adagrad(network.parameters(), 0.1, fused=not settings.shared_negatives)
    batches.shuffle()
    done = torch.zeros(1, dtype=torch.int64)

    def step(summed: Callable[..., Tensor]) -> None:
        optimizer.zero_grad()
        with use_mixed_precision(CPU, has_fast_bfloat16(CPU)):
            loss = network(batches.get_batch(done.add_(1)), summed)
        loss.backward()
        optimizer.step()

    compiled = cache(lambda: torch.compile(_summed_loss, dynamic=True))  # not on the peer's time
    losses = (_summed_loss, lambda *arguments: compiled()(*arguments))
    return network, [partial(step, summed) for summed in losses], batches.batch_count


def create_margin_step(
    vectors: Tensor, shifts: Tensor, triples: Tensor, sparse: bool
) -> Callable[[], None]:
    """TransE's, on 1,024 triples with a wrong tail each."""
    optimizer = torch.optim.Adagrad([vectors, shifts], 0.01, fused=not sparse)

    def step() -> None:
        heads, relations, tails = triples[torch.randint(len(triples), (1024,))].T
        ids = torch.stack([heads, tails, torch.randint(len(vectors), (1024,))])
        rows = F.normalize(F.embedding(ids, vectors, sparse=sparse), dim=2)
        right, wrong = (rows[0] + F.embedding(relations, shifts) - rows[1:]).abs().sum(2)
        optimizer.zero_grad()
        (1 + right - wrong).relu().mean().backward()
        optimizer.step()

    return step
