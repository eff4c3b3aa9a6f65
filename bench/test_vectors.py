"""From a graph to vectors at the usual settings, beside gensim on walks that are made for it."""

import statistics
import time

import numpy as np
import pytest
import scipy.sparse
import torch

import kgfast
from bench.graphs import convert_to_graph
from bench.peers.graphs import create_word2vec
from bench.processes import time_statements
from kgfast.evaluation.embedding_protocols import evaluate_embeddings
from kgfast.models.node_embedding.skipgram import WalkCorpus, WalkSettings


def train_with_gensim(network, rounds, fraction, seed, directory):
    """On kgfast's own walks. Only training is timed: they are on disk, and counted."""
    pytest.importorskip("gensim")
    corpus = WalkCorpus(convert_to_graph(network), WalkSettings(), seed)
    walks = torch.cat(
        [piece for number in range(rounds) for piece in corpus.generate_walks(number)]
    )
    model, train = create_word2vec(
        walks[: int(fraction * len(walks))], corpus.count_tokens(), seed, directory
    )
    start = time.perf_counter()
    train()
    seconds = time.perf_counter() - start
    return torch.from_numpy(model.wv[list(map(str, range(network.shape[0])))]), seconds / fraction


@pytest.mark.parametrize("implementation", ["kgfast", "kgfast with reuse 2", "gensim"])
def test_vectors(request, report, tmp_path, network, device, implementation):
    """On a million nodes, kgfast makes one of the ten rounds, and gensim 3% of one."""
    is_small, directory = network.shape[0] < 10**5, request.config.getoption("data")
    if not is_small and implementation == "kgfast with reuse 2":
        pytest.skip("timed on the small graph only")
    rounds, times, scores = 10 if is_small else 1, [], []
    for seed in range(3 if is_small else 1):
        if implementation == "gensim":
            vectors, seconds = train_with_gensim(
                network, rounds, 1 if is_small else 0.03, seed, tmp_path
            )
        else:
            changes = {"walks": rounds} | ({} if implementation == "kgfast" else {"reuse": 2})
            run = kgfast.embed(network, recipe="paper", seed=seed, device=device, **changes)
            vectors, seconds = run.model.vectors, run.seconds["train"]
        times.append(seconds * 10 / rounds)
        if is_small and directory:
            labels = kgfast.load_network(f"{directory}/blogcatalog").labels
            test = evaluate_embeddings(vectors, labels, "logistic", repeats=10, seed=0)
            scores.append([test["micro_f1"], test["macro_f1"]])
    report(statistics.median(times), "s")
    if scores:
        print(
            f"\n{implementation}: Micro-F1 and Macro-F1 {np.mean(scores, 0).round(4)} of {scores}"
        )


@pytest.mark.parametrize("implementation", ["kgfast", "the graph and both tables"])
def test_vector_memory(report, tmp_path, network, implementation):
    """Beyond the imports. The caller's matrix counts towards kgfast's peak."""
    if implementation != "kgfast":
        report((4 * network.nnz + (8 + 2 * 128 * 4) * network.shape[0]) / 2**20, "MiB")
        return
    scipy.sparse.save_npz(tmp_path / "graph.npz", network.astype(bool), compressed=False)
    setup = "import kgfast, scipy.sparse; kgfast.embed([('a', 'b')], 'node2vec', progress=False)"
    matrix = f"scipy.sparse.load_npz({str(tmp_path / 'graph.npz')!r})"
    work = f"kgfast.embed({matrix}, 'node2vec', walks=1, length=10, progress=False)"
    report(time_statements(setup, work).peak / 2**20, "MiB")
