"""Whole jobs as a practised user would write them, from the same files to the same results.

Long training is timed on some steps, and a job returns the seconds that the rest would take. Peers
skip what kgfast adds: calibration, relation ranks, checksums and checks of the input.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import safetensors.torch
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from bench.peers import graphs, training
from bench.peers.relational import create_pruned_epoch, create_typed_edges
from bench.peers.scores import compute_plain_ranks
from bench.table.inputs import Inputs
from bench.table.measurement import measure_median_seconds

_CHUNK = 2**23  # scores at a time, which is about the fastest


def _read_triples(*paths: Path) -> tuple[list[np.ndarray], pd.Index, pd.Index]:
    frames = [pd.read_csv(path, sep="\t", engine="pyarrow") for path in paths]
    triples = pd.concat(frames)
    ends, entities = pd.concat([triples["head"], triples["tail"]]).factorize()
    relation_ids, relations = triples["relation"].factorize()
    ids = np.column_stack([ends[: len(triples)], relation_ids, ends[len(triples) :]])
    return np.split(ids, np.cumsum([len(frame) for frame in frames])[:-1]), entities, relations


def _estimate_remaining_seconds(total: float, *variants: Callable[[], object]) -> float:
    """The seconds of `total` calls of the fastest variant, less all those spent here."""
    start, times = time.perf_counter(), []
    for work in variants:
        work()  # which may compile
        times.append(measure_median_seconds(work, 0.7))
    return total * min(times) - (time.perf_counter() - start)


def inspect(inputs: Inputs, _: Path) -> None:
    triples = pd.DataFrame(
        _read_triples(inputs / "triples.tsv")[0][0], columns=list("hrt")
    ).drop_duplicates()
    triples.groupby("r").nunique(), pd.concat([triples.h, triples.t]).value_counts().describe()
    for ends in (["h", "t"], ["t", "h"]):
        triples.merge(triples, left_on=["h", "t"], right_on=ends).value_counts(["r_x", "r_y"])


def split(inputs: Inputs, out: Path) -> None:
    from pykeen.triples import TriplesFactory

    triples = TriplesFactory.from_labeled_triples(
        pd.read_csv(inputs / "triples.tsv", sep="\t", engine="pyarrow").to_numpy()
    )
    for number, part in enumerate(triples.split([0.8, 0.1, 0.1], random_state=0)):
        pd.DataFrame(part.triples).to_csv(f"{out}{number}.tsv", sep="\t", index=False)


def _add_inverses(triples: np.ndarray, relations: int) -> np.ndarray:
    return np.concatenate([triples, triples[:, ::-1] + np.array([0, relations, 0])])


def _create_filters(
    queries: np.ndarray, known: np.ndarray, step: int
) -> list[tuple[Tensor, Tensor]]:
    """For each `step` queries, the rows and columns of their known answers."""
    known = known[np.isin(known[:, 0], queries[:, 0])]
    sides = (pd.DataFrame(x, columns=list("hrt")) for x in (queries, known))
    matches = next(sides).reset_index().merge(next(sides), on=["h", "r"])
    rows, columns = (
        torch.tensor(matches["index"].to_numpy()),
        torch.tensor(matches["t_y"].to_numpy()),
    )
    cuts = torch.searchsorted(rows, torch.arange(0, len(queries), step)[1:])
    return list(zip((rows % step).tensor_split(cuts), columns.tensor_split(cuts), strict=True))


@torch.no_grad()
def _rank(encode, vectors: Tensor, triples: np.ndarray, known: np.ndarray, relations: int) -> float:
    queries, step = _add_inverses(triples, relations), max(64, _CHUNK // len(vectors))
    filters, queries = (
        _create_filters(queries, _add_inverses(known, relations), step),
        torch.tensor(queries),
    )
    bias = torch.zeros(len(vectors))
    ranks = compute_plain_ranks(
        encode(queries[:, 0], queries[:, 1]), vectors, bias, queries[:, 2], filters, step
    )
    return float(ranks.reciprocal().mean())


def _read_splits(inputs: Inputs) -> tuple[list[np.ndarray], pd.Index, pd.Index]:
    return _read_triples(*(inputs / f"data/{split}.tsv" for split in ("train", "valid", "test")))


class Training(NamedTuple):
    """One epoch of kgfast's own default recipe and batches, by autograd and torch.optim."""

    model: str

    def __call__(self, inputs: Inputs, out: Path) -> float:
        splits, entities, relations = _read_splits(inputs)
        network, variants, steps = training.prepare_training(
            self.model, splits[0], len(entities), len(relations), inputs / "text.tsv", entities
        )
        remaining_seconds = _estimate_remaining_seconds(steps, *variants)
        for triples in splits[1:]:
            _rank(
                network.eval().query,
                network.candidates(),
                triples,
                np.concatenate(splits),
                len(relations),
            )
        torch.save((network.state_dict(), entities, splits), out)
        return remaining_seconds


def margin_training(inputs: Inputs, out: Path) -> float:
    """20 epochs. PyKEEN takes longer than this."""
    splits, entities, relations = _read_splits(inputs)
    vectors, shifts = (torch.randn(len(x), 100).requires_grad_() for x in (entities, relations))
    variants = (
        training.create_margin_step(vectors, shifts, torch.tensor(splits[0]), x)
        for x in (True, False)
    )
    remaining_seconds, units = (
        _estimate_remaining_seconds(20 * len(splits[0]) / 1024, *variants),
        F.normalize(vectors.detach()),
    )
    batches = 2 * sum(map(len, splits[1:])) / 50
    remaining_seconds += _estimate_remaining_seconds(
        batches, lambda: (torch.cdist(units[:50], units, p=1) < 1).sum(1)
    )
    torch.save((vectors, shifts, entities, splits), out)
    return remaining_seconds


def _load_saved_parts(directory: Path, *parts: str) -> list:
    paths = (next(directory.glob(f"{part}-*")) for part in parts)
    return [
        pd.Index(pd.read_parquet(path)["id"])
        if path.suffix == ".parquet"
        else safetensors.torch.load_file(path)
        for path in paths
    ]


def _load_distmult(inputs: Inputs) -> tuple:
    weights, triples = _load_saved_parts(inputs / "distmult", "weights", "triples")
    vectors, gates = weights["entities"], weights["relations"]
    known = torch.cat(list(triples.values())).numpy()
    return (
        (lambda entity, relation: vectors[entity] * gates[relation]),
        vectors,
        triples["test"].numpy(),
        known,
        len(gates) // 2,
    )


def evaluate(inputs: Inputs, _: Path) -> None:
    _rank(*_load_distmult(inputs))


def _predict(inputs: Inputs, queries: pd.DataFrame) -> pd.DataFrame:
    encode, vectors, _, known, _ = _load_distmult(inputs)
    entities, relations = _load_saved_parts(inputs / "distmult", "entities", "relations")
    ids = [entities.get_indexer(queries["head"]), relations.get_indexer(queries["relation"])]
    queries, step, best = np.column_stack([*ids, ids[0]]), max(64, _CHUNK // len(vectors)), []
    for part, filtered in zip(
        torch.tensor(queries).split(step), _create_filters(queries, known, step), strict=True
    ):
        scores = encode(part[:, 0], part[:, 1]) @ vectors.T
        scores[filtered] = -torch.inf
        best.append(scores.topk(10))
    scores, tails = (torch.cat(part).view(-1).numpy() for part in zip(*best, strict=True))
    return queries.loc[queries.index.repeat(10)].assign(tail=entities[tails], score=scores)


def predict_one(inputs: Inputs, _: Path) -> None:
    _predict(inputs, pd.DataFrame([inputs.get_test_triple()], columns=["head", "relation", "tail"]))


def predict_file(inputs: Inputs, out: Path) -> None:
    _predict(inputs, pd.read_csv(inputs / "queries.tsv", sep="\t")).to_csv(out, index=False)


def classify(inputs: Inputs, _: Path) -> float:
    """As kgfast does, one fit on four fifths of the labels and one on all. It predicts nothing."""
    from torch_geometric.nn import FastRGCNConv

    (triples,), entities, relations = _read_triples(inputs / "triples.tsv")
    labels = pd.read_csv(inputs / "classes.tsv", sep="\t")
    nodes, classes = map(
        torch.tensor, (entities.get_indexer(labels.entity), labels.label.factorize()[0])
    )
    index, types = create_typed_edges(triples, len(relations), "cpu")
    return _estimate_remaining_seconds(
        90, create_pruned_epoch(FastRGCNConv, index, types, 2 * len(relations), nodes, classes)
    )


def _read_undirected(inputs: Inputs) -> tuple[sparse.csr_array, pd.Index]:
    (triples,), entities, _ = _read_triples(inputs / "triples.tsv")
    ends = np.concatenate([triples[:, ::2], triples[:, ::-2]]).astype(np.int32)
    return sparse.csr_array(
        (np.ones(len(ends), bool), tuple(ends.T)), (len(entities),) * 2
    ), entities


class Embedding(NamedTuple):
    """fastnode2vec's sampler and gensim, on 3,000 walks. Numba's compiling is taken off."""

    bias: float

    def __call__(self, inputs: Inputs, out: Path) -> float:
        network, entities = _read_undirected(inputs)
        starts = np.random.default_rng(0).permutation(len(entities))[:3000]
        start = time.perf_counter()
        walk = graphs.create_parallel_sampler(network, starts, self.bias, self.bias)
        walks = torch.from_numpy(walk())
        compiling = time.perf_counter() - start
        model, train = graphs.create_word2vec(
            walks, torch.tensor(np.diff(network.indptr)), 0, out.parent
        )
        remaining_seconds = _estimate_remaining_seconds(
            len(entities) / len(starts), lambda: (walk(), train())
        )
        model.wv.save(str(out))
        return remaining_seconds - compiling


def nearest(inputs: Inputs, _: Path) -> None:
    weights, entities = _load_saved_parts(inputs / "deepwalk", "vectors", "entities")
    vectors = weights["vectors"]
    scores = vectors @ vectors[entities.get_loc(inputs.get_test_triple()[0])] / vectors.norm(dim=1)
    entities[scores.topk(11).indices.numpy()]


def export(inputs: Inputs, out: Path) -> float:
    from gensim.models import KeyedVectors

    weights, entities = _load_saved_parts(inputs / "deepwalk", "vectors", "entities")
    subset = KeyedVectors(weights["vectors"].shape[1])
    subset.add_vectors(list(entities[:1500]), weights["vectors"][:1500].numpy())
    return _estimate_remaining_seconds(
        len(entities) / 1500, lambda: subset.save_word2vec_format(str(out))
    )


def _rwr(inputs: Inputs, seeds: list[str]) -> None:
    network, entities = _read_undirected(inputs)
    transitions = graphs.create_transition_matrix(network)
    scores = graphs.create_power_solver("torch CSR", transitions, entities.get_indexer(seeds))(1e-6)
    entities[scores.topk(10).indices.view(-1).numpy()]


def rwr_one(inputs: Inputs, _: Path) -> None:
    _rwr(inputs, inputs.get_test_triple()[:1])


def rwr_sets(inputs: Inputs, _: Path) -> None:
    _rwr(inputs, list(pd.read_csv(inputs / "seeds.tsv").seed))
