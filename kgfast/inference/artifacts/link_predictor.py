"""`Model`: a trained link predictor with its graph, and its saved form."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kgfast.data.attributes.labels import Labels
from kgfast.data.candidates.sets import CandidateSets
from kgfast.data.graph import KnowledgeGraph, TripleWeights
from kgfast.data.names import Names
from kgfast.data.rows import Ids, RaggedArray, compute_row_keys
from kgfast.errors import KgfastError
from kgfast.evaluation.calibration_model import Calibration
from kgfast.evaluation.scorers import Scorer, create_entity_scorer
from kgfast.evaluation.stored_results import StoredResults
from kgfast.models import EmbeddingModel, GraphContext, Predictor, get_model_spec, get_model_specs
from kgfast.models.registry import OWN_MODEL_PREFIX
from kgfast.runtime import resolve_device, use_seed
from kgfast.storage.artifacts import ArtifactReader, StrPath, open_artifact, save_artifact
from kgfast.storage.atomic import read_manifest
from kgfast.storage.manifests import LINK_PREDICTOR, check_weight_shapes


@dataclass
class Model:
    """A trained link predictor.

    Attributes:
        kind: The model's name, such as "complex".
        network: The weights, as an `nn.Module`.
        graph: The names and triples. After a refit, `graph.train` has the held-out triples too.
        training: The recipe, the seed, and each epoch's loss and validation MRR.
        words: The vocabulary of a model that reads descriptions.
        calibration: Maps scores to probabilities, if there were enough validation triples.
        stored_results: The test results from before a refit that trained on the test triples.
        inherited: [n, 3] triples outside `graph.train` that a warm start's source was trained on.
    """

    kind: str
    network: Predictor
    graph: KnowledgeGraph = field(repr=False)
    training: dict[str, Any] = field(default_factory=dict, repr=False)
    words: Names | None = field(default=None, repr=False)
    calibration: Calibration | None = field(default=None, repr=False)
    stored_results: StoredResults | None = field(default=None, repr=False)
    inherited: Ids = field(default_factory=lambda: np.empty((0, 3), np.int64), repr=False)

    @property
    def generated_splits(self) -> list[str]:
        """The names of the held-out splits of `graph` that kgfast made, and no file supplied."""
        return self.training.get("generated_splits", [])

    @cached_property
    def context(self) -> GraphContext:
        """The graph as `network` reads it, with cached derived structures."""
        return GraphContext(self.graph)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(chain(self.network.parameters(), self.network.buffers())).device

    def create_scorer(self) -> Scorer:
        """Returns a scorer of (entity, relation) pairs for the current weights."""
        return create_entity_scorer(self.network, self.context)

    def get_calibration(self) -> Calibration:
        """Returns `calibration`, or raises if there is none."""
        if self.calibration is None:
            raise KgfastError("This model has no probabilities: it had too few validation triples.")
        return self.calibration

    def get_vocabulary(self) -> Names:
        """Returns `words`, or raises if the model reads no descriptions."""
        if self.words is None:
            raise KgfastError(f"{self.kind} has no word embeddings. Use text-transe.")
        return self.words

    def get_embedding_model(self) -> EmbeddingModel:
        """Returns `network` or its member that has embeddings, or raises if there is none."""
        if (network := self.network.get_embedding_model()) is None:
            raise KgfastError(f"This {self.kind} model has no vectors. Try ssme or complex.")
        return network

    def save(self, folder: StrPath, overwrite: bool = False) -> None:
        """Saves the model atomically.

        Args:
            folder: The output directory.
            overwrite: Whether a model in that directory may be replaced.
        """
        graph = self.graph
        names = {"entities": graph.entities, "relations": graph.relations, "words": self.words}
        names["types"] = None if graph.types is None else graph.types.names
        triples = {split: rows.astype("int32") for split, rows in graph.splits.items()}
        tensors: dict[str, Any] = {"weights": self.network.state_dict(), "triples": triples}
        manifest: dict[str, Any] = {
            "model": self.kind,
            "settings": asdict(self.network.settings),
            "training": self.training,
        }
        if graph_arrays := _get_graph_arrays(graph):
            tensors["graph"], manifest["graph"] = graph_arrays, list(graph_arrays)
        if self.calibration is not None:
            manifest["calibration"] = asdict(self.calibration)
        if len(self.inherited):
            triples["inherited"] = self.inherited.astype("int32")
        if self.stored_results is not None:
            tensors["results"] = self.stored_results.to_arrays()
            manifest["results"] = {"calibration": self.stored_results.calibration}
        save_artifact(folder, LINK_PREDICTOR, manifest, names, tensors, overwrite)


def _get_graph_arrays(graph: KnowledgeGraph) -> dict[str, np.ndarray]:
    """Returns the content of graph.safetensors: types, candidate sets and triple weights."""
    arrays: dict[str, np.ndarray] = {} if graph.types is None else {"types": graph.types.pairs}
    if graph.candidates is not None:
        arrays |= {
            "sets": graph.candidates.sets,
            "member_ids": graph.candidates.members.ids,
            "member_offsets": graph.candidates.members.offsets,
        }
    if graph.weights is not None:
        arrays["weights"] = graph.weights.get_values(graph.get_all_triples())
    return arrays


def _read_candidates(arrays: dict[str, np.ndarray], entity_count: int) -> CandidateSets:
    """Format 1 stores either lists of members, or a row of packed bits for each set."""
    if "members" in arrays:
        masks = (np.unpackbits(bits, count=entity_count) for bits in arrays["members"])
        return CandidateSets.from_arrays(arrays["sets"], map(np.flatnonzero, masks), entity_count)
    members = RaggedArray(arrays["member_ids"], arrays["member_offsets"])
    if ((members.ids < 0) | (members.ids >= entity_count)).any():
        raise ValueError("its candidates use entities that it lacks")
    return CandidateSets(arrays["sets"], members, entity_count)


def _read_graph(artifact: ArtifactReader) -> tuple[KnowledgeGraph, Ids]:
    """Returns the saved graph, and the model's inherited triples."""
    splits: dict[str, Any] = {
        name: triples.astype("int64") for name, triples in artifact.read_arrays("triples").items()
    }
    entities, relations = artifact.read_names("entities"), artifact.read_names("relations")
    for triples in filter(len, splits.values()):
        max_entity, max_relation = triples[:, ::2].max(), triples[:, 1].max()
        if triples.min() < 0 or max_entity >= len(entities) or max_relation >= len(relations):
            raise ValueError("its triples use names that it lacks")
    inherited = splits.pop("inherited", splits["train"][:0].copy())
    graph = KnowledgeGraph(entities, relations, **splits)
    arrays = artifact.read_arrays("graph") if "graph" in artifact.manifest else {}
    if "types" in arrays:
        graph = replace(graph, types=Labels(artifact.read_names("types"), arrays["types"]))
    if "sets" in arrays:
        graph = replace(graph, candidates=_read_candidates(arrays, len(entities)))
    if "weights" in arrays:
        triples = graph.get_all_triples()
        rows = np.unique(compute_row_keys(triples), return_index=True)[1]
        graph = replace(graph, weights=TripleWeights(triples[rows], arrays["weights"][rows]))
    return graph, inherited


ModelSource = Model | StrPath


def _build_network(
    build: Callable[[], Predictor], weights: dict[str, torch.Tensor], manifest: dict[str, Any]
) -> Predictor:
    """Checks the shapes on the meta device first, so that an edited size allocates nothing."""
    is_user_class = manifest["model"].startswith(OWN_MODEL_PREFIX)
    # A user's class may compute as it is built, which the meta device cannot do.
    with suppress(RuntimeError) if is_user_class else nullcontext(), torch.device("meta"):
        network = build()
        check_weight_shapes(network, weights, manifest)
    if not is_user_class:
        return network
    # It may also keep tensors outside its state dict, which must be initialized as in training.
    with use_seed(manifest["training"]["seed"]):
        return build()


def load(
    folder: StrPath, device: str | torch.device = "cpu", own_class: type[Predictor] | None = None
) -> Model:
    """Loads a link predictor that `train` saved. Loading reads data only, and runs no code.

    Args:
        folder: The model's directory.
        device: Where to put the weights, whichever device trained them.
        own_class: The class of a user-defined model, which cannot be loaded without it.

    Returns:
        The model.
    """
    device, specs = resolve_device(device), get_model_specs()
    if own_class is not None:
        specs[get_model_spec(own_class).name] = get_model_spec(own_class)
    kind = str(read_manifest(Path(folder).expanduser())[0].get("model"))
    if kind.startswith(OWN_MODEL_PREFIX) and kind not in specs:
        name = kind.removeprefix(OWN_MODEL_PREFIX)
        raise KgfastError(f"Open {folder} from Python: kgfast.load(folder, own_class={name}).")
    with open_artifact(folder, LINK_PREDICTOR) as artifact:
        settings = artifact.read_settings({name: specs[name].settings_class for name in specs})
        manifest, spec, weights = artifact.manifest, specs[kind], artifact.read_tensors("weights")
        graph, inherited = _read_graph(artifact)
        sizes = len(graph.entities), len(graph.relations)
        build = partial(spec.model_class.create_empty, *sizes, settings, weights)
        network = _build_network(build, weights, manifest)
        network.eval().load_state_dict(weights, assign=True)
        model = Model(kind, network, graph, manifest["training"], inherited=inherited)
        if "descriptions" in spec.capabilities:
            model.words = artifact.read_names("words")
        if "calibration" in manifest:
            model.calibration = Calibration(**manifest["calibration"])
        if "results" in manifest:
            arrays, metrics = artifact.read_arrays("results"), manifest["results"]["calibration"]
            model.stored_results = StoredResults.from_arrays(arrays, metrics)
    network.to(device)
    return model


def load_model(model: ModelSource, device: str | torch.device | None) -> Model:
    """Loads a directory. A model in memory is returned itself, moved to `device` if given."""
    if not isinstance(model, Model):
        return load(model, device or "cpu")
    if device is not None:
        model.network.to(resolve_device(device))
    return model
