"""`Vectors`: named node embeddings, and how they are saved."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kgfast.data.names import Names
from kgfast.inference.artifacts.link_predictor import Model, load
from kgfast.models.registry import get_model_specs
from kgfast.runtime import resolve_device
from kgfast.storage.artifacts import StrPath, open_artifact, read_artifact_kind, save_artifact
from kgfast.storage.manifests import EMBEDDINGS, LINK_PREDICTOR


@dataclass
class Vectors:
    """The embeddings that `embed` trains and `load_vectors` opens. `model[name]` is one row.

    Attributes:
        kind: the model's name, such as "deepwalk".
        nodes: the name of each row.
        vectors: [node_count, dim]. The row of a node that training never reached is zero.
        settings: the hyperparameters.
        training: the recipe, the seed, and whether the run was directed or interrupted.
    """

    kind: str
    nodes: Names = field(repr=False)
    vectors: Tensor = field(repr=False)
    settings: dict[str, Any]
    training: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def names(self) -> list[str]:
        """The nodes' ids, in row order."""
        return self.nodes.ids.to_pylist()

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, name: str | int) -> Tensor:
        row = self._rows_by_name.get(str(name))
        return self.vectors[self.nodes.resolve(name) if row is None else row]

    @cached_property
    def _rows_by_name(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    def save(self, folder: StrPath, overwrite: bool = False) -> None:
        """Saves to the directory `folder`. With `overwrite`, replaces a model that is there."""
        manifest = {"model": self.kind, "settings": self.settings, "training": self.training}
        tensors = {"vectors": {"vectors": self.vectors}}
        save_artifact(folder, EMBEDDINGS, manifest, {"entities": self.nodes}, tensors, overwrite)


def load_vectors(folder: StrPath, device: str | torch.device = "cpu") -> Vectors:
    """Opens saved embeddings. It reads data only, and runs no code.

    Args:
        folder: a directory that `embed` saved.
        device: where to put the embeddings.

    Returns:
        The embeddings, [node_count, dim], with their names.
    """
    device, specs = resolve_device(device), get_model_specs("node_embedding")
    with open_artifact(folder, EMBEDDINGS) as artifact:
        artifact.read_settings({name: spec.settings_class for name, spec in specs.items()})
        name, settings, training = (artifact.manifest[k] for k in ("model", "settings", "training"))
        nodes, vectors = (
            artifact.read_names("entities"),
            artifact.read_tensors("vectors")["vectors"],
        )
        if vectors.shape != (len(nodes), settings["dim"]):
            raise ValueError("its vectors do not match its names")
        return Vectors(name, nodes, vectors.to(device), settings, training)


def get_entity_vectors(model: Vectors | Model | StrPath) -> Vectors:
    """Returns what `embed` made, or a link predictor's entity embeddings, from memory or disk."""
    if not isinstance(model, Vectors | Model):
        model = load(model) if read_artifact_kind(model) == LINK_PREDICTOR else load_vectors(model)
    if isinstance(model, Vectors):
        return model
    network = model.get_embedding_model()
    table = network.get_entity_embeddings().detach()
    if not (is_trained := model.graph.get_trained_entity_mask()).all():
        table = table * torch.tensor(is_trained, device=table.device)[:, None]
    return Vectors(model.kind, model.graph.entities, table, asdict(network.settings))
