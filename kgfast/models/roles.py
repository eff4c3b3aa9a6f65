"""What the rows of each tensor in a model's state dict are indexed by.

The sampled softmax and sharding split the "entity" tensors, and a warm start matches the rows of
"entity", "relation" and "word" tensors by name.
"""

import re
from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn

from kgfast.errors import KgfastError

# "relation" has a row per relation, and may have the inverses after them. "data" is an input that
# is stored with the weights, and never trained or copied. "shared" is everything else.
Role = Literal["entity", "relation", "word", "data", "shared"]

_ENTITY_NAME = re.compile("entit|node")


def resolve_roles(
    model: nn.Module, declared: Mapping[str, Role], entity_count: int, relation_count: int, dim: int
) -> dict[str, Role]:
    """Returns the role of each name in `model.state_dict()`.

    A tensor takes the role declared for its name, or else for its top-level submodule. An
    undeclared tensor takes the role that its row count suggests. If that count fits both entities
    and relations, tensors whose name contains "entit" or "node" are the entity tables.

    Raises:
        KgfastError: if such a tie remains.
    """
    roles: dict[str, Role] = {}
    tied_names = []
    for name, tensor in model.state_dict().items():
        if role := declared.get(name) or declared.get(name.partition(".")[0]):
            roles[name] = role
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        matches = _match_roles(tensor, owner, entity_count, relation_count, dim)
        is_tied = len(matches) > 1 and tensor.dim() > 1 and not _ENTITY_NAME.search(name)
        roles[name] = "relation" if is_tied else [*matches, "shared"][0]
        tied_names += [name] * is_tied
    if tied_names and "entity" not in roles.values():
        raise KgfastError(
            f"The {entity_count} rows of {', '.join(tied_names)} could be entities or relations. "
            f'Declare them in the class: parameter_roles = {{"{tied_names[0]}": "entity"}}.'
        )
    return roles


def _match_roles(
    tensor: Tensor, owner: nn.Module, entity_count: int, relation_count: int, dim: int
) -> list[Role]:
    """The roles that fit the row count of `tensor`, which belongs to the module `owner`."""
    is_layer = type(owner).__module__.startswith("torch.nn") and not isinstance(
        owner, nn.Embedding | nn.ParameterDict | nn.ParameterList
    )
    # The width of a layer or a bias may equal a count by coincidence.
    if tensor.dim() == 0 or (len(tensor) == dim and (is_layer or tensor.dim() == 1)):
        return []
    matches: list[Role] = ["entity"] if len(tensor) == entity_count else []
    if len(tensor) in (relation_count, 2 * relation_count) and not is_layer:
        matches.append("relation")
    return matches
