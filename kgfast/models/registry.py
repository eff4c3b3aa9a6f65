"""Every model that kgfast trains, by task and by the name that `--model` takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from kgfast.config import BaseSettings, SearchRange
from kgfast.errors import KgfastError, create_choice_error
from kgfast.models.base import Capability, Predictor
from kgfast.models.link_prediction.blend import Blend
from kgfast.models.link_prediction.complex import ComplEx
from kgfast.models.link_prediction.conve import ConvE
from kgfast.models.link_prediction.distmult import DistMult
from kgfast.models.link_prediction.drgcn import DRGCNPredictor
from kgfast.models.link_prediction.rotate import RotatE
from kgfast.models.link_prediction.ssme import SSME, SSMESettings
from kgfast.models.link_prediction.text_transe import TextTransE
from kgfast.models.link_prediction.transe import TransE
from kgfast.models.node_classification.drgcn import DRGCN, AutoClassifier, EnsembleSettings
from kgfast.models.node_classification.gcn_layers import GCNSettings
from kgfast.models.node_classification.rdf2vec import RDF2VecClassifier
from kgfast.models.node_classification.rgat import RGAT, RGATSettings
from kgfast.models.node_classification.rgcn import RGCN
from kgfast.models.node_classification.rwr import RWRClassifier, RWRSettings
from kgfast.models.node_classification.wl import WLClassifier, WLSettings
from kgfast.models.node_embedding.skipgram import DeepWalk, Node2Vec, RDF2Vec, WalkSettings
from kgfast.models.node_embedding.ssme import SSMEEmbedder
from kgfast.models.path_gnn.nbfnet import NBFNet
from kgfast.models.paths.pra import PRA
from kgfast.models.paths.ranker import (
    RWR_OVERRIDES,
    TRAINED_RWR_OVERRIDES,
    PathRanker,
    PathSettings,
)

Task = Literal["link_prediction", "node_classification", "node_embedding", "retrieval"]

# Marks the name that a user's own class is saved under.
OWN_MODEL_PREFIX = "own:"


@dataclass(frozen=True)
class ModelSpec:
    """All that code outside `kgfast.models` may know about a kind of model.

    Attributes:
        name: what `--model` takes and a manifest stores. It is unique within a task.
        trainer: the key of the `Trainer` that fits the model.
        overrides: settings that the name implies, where several names share a class.
    """

    name: str
    task: Task
    model_class: Any
    settings_class: type[BaseSettings]
    trainer: str
    capabilities: frozenset[Capability] = frozenset()
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def from_predictor(cls, name: str, model_class: type[Predictor]) -> "ModelSpec":
        """Returns the spec of a link predictor, from the attributes of its class."""
        attributes = model_class.settings_class, model_class.trainer_key, model_class.capabilities
        return cls(name, "link_prediction", model_class, *attributes)

    @property
    def search_space(self) -> dict[str, SearchRange]:
        """The settings that hyperparameter search may vary, with their ranges."""
        ranges = {item.name: item.metadata.get("search") for item in fields(self.settings_class)}
        return {name: search for name, search in ranges.items() if search}

    def get_search_space(self, settings: BaseSettings) -> dict[str, SearchRange]:
        """Returns `search_space` without the entries that are zero or unused in `settings`."""
        return {
            name: search
            for name, search in self.search_space.items()
            if getattr(settings, name) and name not in settings.unused_names
        }


_SPECS = (
    ModelSpec.from_predictor("ssme", SSME),
    ModelSpec.from_predictor("complex", ComplEx),
    ModelSpec.from_predictor("distmult", DistMult),
    ModelSpec.from_predictor("conve", ConvE),
    ModelSpec.from_predictor("transe", TransE),
    ModelSpec.from_predictor("rotate", RotatE),
    ModelSpec.from_predictor("text-transe", TextTransE),
    ModelSpec.from_predictor("drgcn", DRGCNPredictor),
    ModelSpec.from_predictor("pra", PRA),
    ModelSpec.from_predictor("nbfnet", NBFNet),
    ModelSpec.from_predictor("blend", Blend),
    ModelSpec(
        "auto", "node_classification", AutoClassifier, EnsembleSettings, "node_classification"
    ),
    ModelSpec("drgcn", "node_classification", DRGCN, EnsembleSettings, "node_classification"),
    ModelSpec("rgcn", "node_classification", RGCN, GCNSettings, "node_classification"),
    ModelSpec("rgat", "node_classification", RGAT, RGATSettings, "node_classification"),
    ModelSpec("wl", "node_classification", WLClassifier, WLSettings, "node_classification"),
    ModelSpec("rwr", "node_classification", RWRClassifier, RWRSettings, "node_classification"),
    ModelSpec(
        "rdf2vec", "node_classification", RDF2VecClassifier, WalkSettings, "node_classification"
    ),
    ModelSpec("deepwalk", "node_embedding", DeepWalk, WalkSettings, "skipgram"),
    ModelSpec("node2vec", "node_embedding", Node2Vec, WalkSettings, "skipgram"),
    ModelSpec("rdf2vec", "node_embedding", RDF2Vec, WalkSettings, "skipgram"),
    ModelSpec("ssme", "node_embedding", SSMEEmbedder, SSMESettings, "link_embedding"),
    ModelSpec("pra", "retrieval", PathRanker, PathSettings, "path"),
    ModelSpec(
        "trained-rwr",
        "retrieval",
        PathRanker,
        PathSettings,
        "path",
        overrides=TRAINED_RWR_OVERRIDES,
    ),
    ModelSpec("rwr", "retrieval", PathRanker, PathSettings, "path", overrides=RWR_OVERRIDES),
)


def get_model_specs(task: Task = "link_prediction") -> dict[str, ModelSpec]:
    """Returns the built-in models of `task`, by name."""
    return {spec.name: spec for spec in _SPECS if spec.task == task}


def get_model_spec(model: str | type, task: Task = "link_prediction") -> ModelSpec:
    """Looks up a model.

    Args:
        model: a built-in model's name or class, or a user's subclass of `Predictor`.
        task: the task within which to look.

    Raises:
        KgfastError: if `model` is none of these.
    """
    specs = get_model_specs(task)
    for spec in specs.values():
        if model in (spec.name, spec.model_class):
            return spec
    if isinstance(model, str):
        raise create_choice_error("model", model, specs)
    if task != "link_prediction" or not (isinstance(model, type) and issubclass(model, Predictor)):
        raise KgfastError(f"`model` must be a name or a link predictor's class, not {model!r}.")
    return ModelSpec.from_predictor(OWN_MODEL_PREFIX + model.__name__, model)
