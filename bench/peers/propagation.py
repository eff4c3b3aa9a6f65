"""NBFNet's layer in PyTorch Geometric, with the formula and weights of `kgfast.nn.NBFNetConv`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import MessagePassing

from kgfast.nn import NBFNetConv


class PyGNBFNetConv(MessagePassing):
    """States are [nodes, queries, channels], so that a message is one contiguous row."""

    def __init__(self, layer: NBFNetConv) -> None:
        super().__init__(aggr="sum", node_dim=0)
        self.relations, self.weight, self.affine = layer.relations, layer.weight, layer.affine

    def forward(
        self, h: Tensor, boundary: Tensor, edge_index: Tensor, edge_type: Tensor, degrees: Tensor
    ) -> Tensor:
        messages = self.propagate(edge_index, x=h, vectors=self.relations[edge_type]) + boundary
        sums = torch.cat([h, messages * degrees.rsqrt()], 2) @ self.weight + self.affine[0]
        return h + F.layer_norm(sums, h.shape[2:], self.affine[1], self.affine[2]).relu()

    def message(self, x_j: Tensor, vectors: Tensor) -> Tensor:
        return x_j * vectors
