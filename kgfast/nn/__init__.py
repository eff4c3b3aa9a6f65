"""Layers and encoders. The graph layers are public, for use in your own models."""

from kgfast.nn.nbfnet import NBFNetConv, PathStates
from kgfast.nn.query_graph import QueryGraph
from kgfast.nn.rgat import RGATConv
from kgfast.nn.rgcn import DRGCNConv, RGCNConv

__all__ = ["DRGCNConv", "NBFNetConv", "PathStates", "QueryGraph", "RGATConv", "RGCNConv"]
