"""Walks, skip-gram, RWR and path features."""

import numpy as np
import torch
from scipy import sparse

RESTART = 0.15


def create_parallel_sampler(network, starts, p, q, length=80):
    """fastnode2vec's sampler, under a parallel loop that takes Python out of its time."""
    import numba
    from fastnode2vec.graph import _random_walk as walk

    numba.set_num_threads(torch.get_num_threads())

    @numba.njit(parallel=True)
    def walks(offsets, neighbours, starts):
        out = np.empty((len(starts), length), np.int32)
        for i in numba.prange(len(starts)):
            out[i] = walk(offsets, neighbours, length, p, q, starts[i])
        return out

    return lambda: walks(network.indptr, network.indices, starts)


def create_word2vec(walks, counts, seed, directory):
    """gensim's model, and a function that trains it on these walks, which are then on disk."""
    from gensim.models import Word2Vec

    path = directory / "walks.txt"
    path.write_text("\n".join(" ".join(map(str, walk)) for walk in walks.tolist()))
    options = {"sg": 1, "window": 10, "negative": 5, "sample": 0, "min_count": 0, "seed": seed}
    model = Word2Vec(vector_size=128, workers=torch.get_num_threads(), **options)
    model.build_vocab_from_freq({str(n): count for n, count in enumerate(counts.tolist())})
    sizes = {"total_examples": len(walks), "total_words": walks.numel()}
    return model, lambda: model.train(corpus_file=str(path), epochs=1, **sizes)


def run_power_iteration(step, start, tolerance):
    scores, restarts = start, RESTART * start
    for _ in range(100):
        before, scores = scores, step(scores, restarts)
        if abs(scores - before).sum(0).max() < tolerance:
            break
    return torch.as_tensor(scores).view(len(start), -1).T


def create_transition_matrix(network, dtype=np.float32):
    """Of a symmetric matrix without weights."""
    probabilities = ((1 - RESTART) / np.diff(network.indptr)).astype(dtype)
    return sparse.csr_array(
        (probabilities[network.indices], network.indices, network.indptr), network.shape
    )


def create_power_solver(implementation, transitions, seeds, device="cpu"):
    """A function of the tolerance, by "SciPy" or by "torch CSR"."""
    start = np.zeros((transitions.shape[0], len(seeds)), transitions.dtype)
    start[seeds, np.arange(len(seeds))] = 1
    start = start.squeeze()
    if implementation == "SciPy":
        return lambda tolerance: run_power_iteration(
            lambda x, u: transitions @ x + u, start, tolerance
        )
    parts = (
        torch.from_numpy(part)
        for part in (transitions.indptr, transitions.indices, transitions.data)
    )
    matrix = torch.sparse_csr_tensor(*parts, transitions.shape, check_invariants=False).to(device)
    product, start = (
        torch.addmv if len(seeds) == 1 else torch.addmm,
        torch.tensor(start, device=device),
    )
    return lambda tolerance: run_power_iteration(
        lambda x, u: product(u, matrix, x), start, tolerance
    )


def create_step_matrices(context):
    triples, steps = context.with_inverses(context.triples), []
    for relation in range(2 * context.relation_count):
        ends = triples[triples[:, 1] == relation, ::2].T.astype(np.int32)
        probabilities = 1 / np.bincount(ends[0])[ends[0]].astype(np.float32)
        steps.append(
            sparse.csr_array(
                (probabilities, tuple(ends)), (context.entity_count, context.entity_count)
            )
        )
    return steps


def walk_paths_with_scipy(steps, seeds, paths):
    starts = (np.arange(len(seeds), dtype=np.int32), seeds.astype(np.int32))
    ones = np.ones(len(seeds), np.float32)
    cache = {(): sparse.csr_array((ones, starts), (len(seeds), steps[0].shape[0]))}

    def walk_path(path):
        if path not in cache:
            cache[path] = walk_path(path[:-1]) @ steps[path[-1]]
        return cache[path]

    return [walk_path(tuple(step for step in path if step >= 0)) for path in paths.tolist()]
