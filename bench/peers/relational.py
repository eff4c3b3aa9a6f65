"""R-GCN by PyTorch Geometric."""

import torch
import torch.nn.functional as F


def create_typed_edges(triples, relations, device):
    heads, kinds, tails = torch.tensor(triples, device=device).T
    index = torch.stack([torch.cat([heads, tails]), torch.cat([tails, heads])])
    return index, torch.cat([kinds, kinds + relations])


def create_pruned_epoch(layer, index, types, relations, nodes, classes, bases=None, l2=0):
    from torch_geometric.utils import k_hop_subgraph

    seen, index, nodes, kept = k_hop_subgraph(nodes, 2, index, True, directed=True)
    types, device = types[kept], index.device
    first = layer(len(seen), 16, relations, bases).to(device)
    second = layer(16, int(classes.max()) + 1, relations, bases).to(device)
    last = torch.isin(index[1], nodes)
    inner = index[:, last], types[last]
    groups = [{"params": first.parameters(), "weight_decay": l2}, {"params": second.parameters()}]
    optimizer = torch.optim.Adam(groups, lr=0.01, fused=True)

    def epoch():
        optimizer.zero_grad()
        scores = second(first(None, index, types).relu(), *inner)
        F.cross_entropy(scores[nodes], classes).backward()
        optimizer.step()

    return epoch
