"""The base classes of node classifiers and node embedding models."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from kgfast.errors import KgfastError
from kgfast.models.network_context import NetworkContext

log = logging.getLogger("kgfast")


class NodeModel(nn.Module, ABC):
    """A model that learns from a `NetworkContext`.

    Args:
        settings: an instance of the registry entry's settings class.
    """

    supports_edge_weights: ClassVar[bool] = True

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings

    @classmethod
    @abstractmethod
    def get_recipes(cls, context: NetworkContext) -> Mapping[str, Any]:
        """Returns the settings of each named recipe for `context`, including "default"."""

    @classmethod
    def finalize_settings(
        cls, settings: Any, overrides: Mapping[str, Any], context: NetworkContext
    ) -> Any:
        """Returns `settings`, checked and adjusted after the user's `overrides` were applied."""
        return settings


class NodeEmbedder(NodeModel):
    """Learns one embedding per node. After training, `embeddings` is [node_count, dim]."""

    embeddings: Tensor

    def set_embeddings(self, embeddings: Tensor, is_trained: Tensor) -> None:
        """Stores `embeddings`, zeroing in place the rows that still hold random initial values.

        Args:
            embeddings: [node_count, dim].
            is_trained: boolean, [node_count].
        """
        if not is_trained.any():
            raise KgfastError("No walk could take a step. Check the metapath and `directed`.")
        if untrained_count := int((~is_trained).sum()):
            log.warning(
                "%s node(s) have no edge that training used. Their vectors are zero.",
                f"{untrained_count:,}",
            )
        self.embeddings = nn.Buffer(embeddings.masked_fill_(~is_trained[:, None], 0))


class NodeClassifier(NodeModel):
    """Predicts class probabilities for nodes. All learned state is in the state dict.

    Attributes:
        reads_text: whether it uses `context.features`.
        is_inductive: whether it can predict on another graph. Only then are its weights saved.
        reports_progress: whether `fit` shows a progress bar of its own.
        held_out_logits: [n, class_count], calibrated, for the concatenated `create_folds` of the
            first `fit`. None if it ran no cross-validation. They are not saved.
    """

    reads_text: ClassVar[bool] = False
    is_inductive: ClassVar[bool] = False
    reports_progress: ClassVar[bool] = False
    held_out_logits: Tensor | None = None

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], settings: Any) -> Self:
        """Returns the classifier whose `state_dict()` is `state`."""
        classifier = cls(settings)
        for name, tensor in state.items():
            classifier.register_buffer(name, tensor)
        return classifier

    @property
    def feature_width(self) -> int | None:
        """The width of the dense features used in training: 0 if sparse, None without features."""
        return None

    @abstractmethod
    def fit(
        self, context: NetworkContext, node_ids: Tensor, targets: Tensor, seed: int, progress: bool
    ) -> None:
        """Trains the classifier.

        A second call refits on other labels of the same graph with the same seed. It may reuse
        tuned hyperparameters, and whatever does not depend on labels.

        Args:
            context: the graph and features.
            node_ids: the labelled nodes, [n].
            targets: their class probabilities, [n, class_count].
            seed: the random seed.
            progress: whether a progress bar may be shown.
        """

    @abstractmethod
    def predict_probabilities(
        self, context: NetworkContext, node_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Predicts the classes of `node_ids`, [n].

        Returns:
            Probabilities, [n, class_count], and whether the model has evidence for each node, [n].
        """
