"""The `Trainer` protocol, its arguments and result, and the look-up of a trainer by its key."""

import math
import os
import pkgutil
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import Names
from kgfast.distributed import ProcessGroup
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.models import ModelSpec, Predictor
from kgfast.training.checkpoint import Checkpoint
from kgfast.training.validation import Validator

# By the `trainer` of a `ModelSpec`. The trainers import this module, so they are named as text.
_TRAINER_CLASSES = {
    "gradient": "gradient.trainer:GradientTrainer",
    "path": "path_trainer:PathTrainer",
    "ensemble": "ensemble_trainer:EnsembleTrainer",
    "node_classification": "node_classification:NodeClassificationTrainer",
    "skipgram": "node_embedding:SkipGramTrainer",
    "link_embedding": "node_embedding:LinkEmbeddingTrainer",
}


@dataclass(frozen=True)
class RunOptions:
    """The options of a training run that are not hyperparameters.

    Attributes:
        progress: whether to show a progress bar.
        group: the processes that share the run.
        stop_after: the last epoch to run. The learning rate schedule still spans all epochs.
        deadline: the `time.monotonic()` after which the trainer raises TimeoutError.
        start: the model whose weights a warm start copies. `freeze` keeps them constant.
        selects_device: whether the trainer replaces `device` once it knows the model's size.
        word_vectors: a word2vec or GloVe file that initializes a text model's word embeddings.
        pretrained: a trained model that an ensemble uses as its embedding member.
    """

    seed: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    progress: bool = True
    group: ProcessGroup = ProcessGroup()  # noqa: RUF009
    checkpoint: Checkpoint | None = None
    stop_after: int | None = None
    deadline: float = math.inf
    start: Model | None = None
    freeze: bool = False
    selects_device: bool = False
    word_vectors: str | os.PathLike[str] | None = None
    pretrained: Model | None = None


@dataclass
class TrainingRecord:
    """The part of `Model.training` that the trainer writes.

    Attributes:
        history: for each epoch, "epoch", "loss" and, if it was validated, "valid_mrr".
        kept_epoch: the epoch whose weights the model has, counted from 1; 0 without epochs.
        interrupted: whether a signal ended training.
    """

    history: list[dict[str, float]] = field(default_factory=list)
    kept_epoch: int = 0
    interrupted: bool = False


class FitResult(NamedTuple):
    """A trained model (under torchrun, this process's shard), and a text model's vocabulary."""

    network: Any
    record: TrainingRecord
    words: Names | None = None


class Trainer(Protocol):
    """A training algorithm. It keeps no state between calls."""

    def fit_model(
        self,
        spec: ModelSpec,
        config: Any,
        context: Any,
        validator: Validator | None,
        options: RunOptions,
    ) -> FitResult:
        """Creates a model and trains it.

        Args:
            spec: the model's registry entry.
            config: its hyperparameters, an instance of `spec.settings_class`.
            context: the graph and side data that the model may read.
            validator: measures the model for early stopping. None disables that.
            options: the seed, the device and the other options of this run.
        """


class LinkTrainer(Trainer, Protocol):
    """A trainer of link predictors, which can also learn the held-out triples afterwards."""

    def refit_model(
        self, network: Any, model: Model, merged_graph: KnowledgeGraph, options: RunOptions
    ) -> Predictor:
        """Returns `network`, trained in place, or a replacement that has learned `merged_graph`.

        Args:
            network: the network of `model`, or a member or shard of it.
            model: the model before the refit, with its graph and training record.
            merged_graph: `model.graph` with held-out triples moved into `train`.
            options: those that `fit_model` received.

        Raises:
            FloatingPointError: if training diverges.
        """


def get_trainer(key: str) -> Any:
    """Returns the `Trainer` for a `ModelSpec.trainer`, which is a `LinkTrainer` for that task."""
    return pkgutil.resolve_name(f"kgfast.training.{_TRAINER_CLASSES[key]}")()
