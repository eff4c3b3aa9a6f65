"""Weight initialization as in PyTorch Geometric."""

import torch
from torch import nn


def create_glorot_parameter(*shape: int) -> nn.Parameter:
    """Returns a Glorot uniform parameter, whose fans are its last two dimensions."""
    bound = (6 / sum(shape[-2:])) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
