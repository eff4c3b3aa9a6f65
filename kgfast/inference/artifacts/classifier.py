"""`Classifier`: a trained node classifier with its predictions, and how it is saved."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from kgfast.data.names import Names
from kgfast.data.rows import Ids
from kgfast.models.node_model import NodeClassifier
from kgfast.models.registry import get_model_specs
from kgfast.storage.artifacts import StrPath, open_artifact, save_artifact
from kgfast.storage.manifests import CLASSIFIER
from kgfast.text.tf_idf import Vocabulary

_PREDICTIONS_STEM = "verdicts"  # fixed by format 1


class ClassPredictions(NamedTuple):
    """A classifier's output for every entity, on the CPU.

    Attributes:
        probabilities: [entity_count, class_count].
        has_evidence: whether the model has evidence for each entity.
        is_listed: whether `Classifier.table` lists each entity by default.
    """

    probabilities: Tensor
    has_evidence: Tensor
    is_listed: Tensor


@dataclass
class Classifier:
    """The model that `classify` trains and `load_classifier` opens.

    Attributes:
        kind: the model's name, such as "drgcn".
        entities, classes, relations: the names of the training graph and of its labels.
        predictions: the output for `entities`.
        settings: the hyperparameters, after tuning.
        training: the recipe, seed, text model, and removed and leaking relations.
        network: the weights of an inductive model, and otherwise None.
        vocabulary: that of the TF-IDF features, if the model has them.
    """

    kind: str
    entities: Names = field(repr=False)
    classes: Names = field(repr=False)
    predictions: ClassPredictions = field(repr=False)
    settings: dict[str, Any]
    training: dict[str, Any] = field(repr=False)
    network: NodeClassifier | None = field(default=None, repr=False)
    relations: Names | None = field(default=None, repr=False)
    vocabulary: Vocabulary | None = field(default=None, repr=False)

    def table(self, entities: Ids | None = None) -> pa.Table:
        """Lists predictions.

        Args:
            entities: entity indices, [n]. By default, the unlabelled entities.

        Returns:
            The columns entity, class, probability and evidence, then `p(CLASS)` for each class.
            An entity without evidence has nulls.
        """
        if entities is None:
            entities = np.flatnonzero(self.predictions.is_listed.numpy())
        probabilities, has_evidence = (part[entities].numpy() for part in self.predictions[:2])
        is_null = ~has_evidence
        columns = self.entities.get_arrow_columns("entity", entities) | {
            "class": self.classes.ids.take(pa.array(probabilities.argmax(1), mask=is_null)),
            "probability": pa.array(probabilities.max(1), mask=is_null),
            "evidence": pa.array(has_evidence),
        }
        by_class = zip(self.classes.ids.to_pylist(), probabilities.T, strict=True)
        return pa.table(columns | {f"p({name})": pa.array(p, mask=is_null) for name, p in by_class})

    def save(self, folder: StrPath, overwrite: bool = False) -> None:
        """Saves to the directory `folder`. With `overwrite`, replaces a model that is there."""
        weights = {} if self.network is None else dict(self.network.state_dict())
        names = {"entities": self.entities, "classes": self.classes, "relations": self.relations}
        if self.vocabulary is not None:
            names["words"], weights["idf"] = self.vocabulary
        tensors = {_PREDICTIONS_STEM: self.predictions._asdict(), "weights": weights}
        manifest = {"model": self.kind, "settings": self.settings, "training": self.training}
        save_artifact(folder, CLASSIFIER, manifest, names, tensors, overwrite)


def load_classifier(folder: StrPath) -> Classifier:
    """Opens a saved classifier. It reads data only, and runs no code.

    Args:
        folder: a directory that `classify` saved.

    Returns:
        The classifier, on the CPU.
    """
    specs = get_model_specs("node_classification")
    with open_artifact(folder, CLASSIFIER) as artifact:
        settings = artifact.read_settings({name: x.settings_class for name, x in specs.items()})
        entities, classes = artifact.read_names("entities"), artifact.read_names("classes")
        predictions = ClassPredictions(**artifact.read_tensors(_PREDICTIONS_STEM))
        shapes = [(len(entities), len(classes)), (len(entities),), (len(entities),)]
        if [part.shape for part in predictions] != shapes or predictions[1].dtype != torch.bool:
            raise ValueError("its predictions do not match its names")
        name, values, training = (artifact.manifest[k] for k in ("model", "settings", "training"))
        model = Classifier(name, entities, classes, predictions, values, training)
        if artifact.has_file("relations.parquet"):
            model.relations = artifact.read_names("relations")
        if artifact.has_file("weights.safetensors"):
            weights = artifact.read_tensors("weights")
            model.network = specs[name].model_class.from_state_dict(weights, settings)
            if "idf" in weights:
                model.vocabulary = Vocabulary(artifact.read_names("words"), weights["idf"])
    return model
