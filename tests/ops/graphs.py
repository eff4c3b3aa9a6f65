import torch

from kgfast import ops


def create_random_graph(device, nodes, edges, weighted=False, seed=0):
    """Directed, with a hub, dangling nodes, parallel edges, 3 relations and some zero weights."""
    generator = torch.Generator().manual_seed(seed)
    index = (torch.rand(2, edges, generator=generator) ** 2 * nodes).long()
    weights = torch.randint(5, (edges,), generator=generator) ** 2 / 3 if weighted else None
    relations = torch.randint(3, (edges,), generator=generator)
    return ops.Graph.from_edges(index, nodes, weights, relations).to(device)


def parse_graph(device, text, is_undirected=False):
    """The text `ab bc` is the edges a -> b and b -> c. Also returns the letters, in id order."""
    letters = sorted(set(text) - {" "})
    index = torch.tensor([[letters.index(letter) for letter in pair] for pair in text.split()]).T
    index = torch.cat([index, index.flip(0)], 1) if is_undirected else index
    return ops.Graph.from_edges(index, len(letters)).to(device), letters


def to_dense_matrix(graph, relation_weights=None):
    graph = graph.to("cpu")
    weights = torch.ones(len(graph.neighbours)) if graph.weights is None else graph.weights
    if relation_weights is not None:
        weights = weights * torch.as_tensor(relation_weights).cpu()[graph.relations]
    matrix = torch.zeros(graph.nodes, graph.nodes, dtype=torch.float64)
    return matrix.index_put_(
        (graph.get_sources(), graph.neighbours), weights.double(), accumulate=True
    )
