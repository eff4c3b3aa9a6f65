"""Views of loaded graphs, for comparison with expected values."""

import networkx as nx
import numpy as np
import pytest

import kgfast

EXAMPLE_TRIPLES = [("Ann Lee", "knows", "Bo"), ("Bo", "lives_in", "Zoë's"), ("Cy", "knows", "Bo")]


def list_triples(graph, split="train"):
    entities, relations = graph.entities.ids.to_pylist(), graph.relations.ids.to_pylist()
    return [(entities[h], relations[r], entities[t]) for h, r, t in graph.splits[split]]


def list_edges(graph, directed=True, **options):
    """Returns each edge as its source, target and weight concatenated, such as "ab1"."""
    network = kgfast.load_network(graph, **options)
    offsets, neighbours, weights, _ = network.build_adjacency(directed)
    names = np.array(network.nodes.ids.to_pylist())
    sources = np.repeat(names, np.diff(offsets))
    weights = [1] * len(sources) if weights is None else weights
    edges = zip(sources, names[neighbours], weights, strict=True)
    return sorted(f"{source}{target}{weight:g}" for source, target, weight in edges)


def assert_pagerank(source, expected_graph, **options):
    scores = {row["entity"]: row["score"] for row in kgfast.rwr(source, top=99, **options)}
    expected = nx.pagerank(expected_graph, tol=1e-10, max_iter=999)
    assert scores == pytest.approx({str(node): x for node, x in expected.items()}, abs=1e-5)
