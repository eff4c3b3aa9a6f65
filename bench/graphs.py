"""Generated graphs, for machines that have no benchmark data."""

import numpy as np
import pyarrow as pa
import scipy.sparse
import torch

from kgfast import ops


def generate_power_law_triples(entities, relations, triples, seed=0):
    rng = np.random.default_rng(seed)

    def sample_skewed(count, exponent):
        weights = np.arange(1, count + 1) ** -exponent
        return rng.choice(count, triples, p=weights / weights.sum())

    head, relation = sample_skewed(entities, 0.7), sample_skewed(relations, 1.3)
    return pa.table({"head": head, "relation": relation, "tail": sample_skewed(entities, 0.9)})


def generate_fb15k_237_sized_graph():
    triples = generate_power_law_triples(14541, 237, 310116)
    return {"train": triples[:272115], "valid": triples[272115:289650], "test": triples[289650:]}


def generate_social_network(nodes, edges, seed=0):
    """Undirected, with power-law degrees and shuffled ids, as a sorted CSR matrix."""
    rng = np.random.default_rng(seed)
    ids, weights = rng.permutation(nodes), np.arange(1, nodes + 1) ** -0.7
    first = rng.permutation(np.repeat(ids, rng.multinomial(edges, weights / weights.sum())))
    second = np.repeat(ids, rng.multinomial(edges, weights / weights.sum()))
    first[:nodes] = np.arange(nodes)  # so that no node is alone
    ends = np.concatenate([[first, second], [second, first]], axis=1).astype(np.int32)
    return scipy.sparse.csr_array((np.ones(2 * edges, bool), tuple(ends)), (nodes, nodes))


def convert_to_graph(matrix, device="cpu"):
    return ops.Graph(torch.from_numpy(matrix.indptr).long(), torch.from_numpy(matrix.indices)).to(
        device
    )
