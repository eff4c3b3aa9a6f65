"""Full-batch training of a graph network, with its hyperparameters chosen by cross-validation."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kgfast import ops
from kgfast.config import BaseSettings, define_setting
from kgfast.errors import KgfastError
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification import cross_validation
from kgfast.models.node_model import NodeClassifier
from kgfast.ops.core.memory import allocate_huge_pages
from kgfast.runtime import use_seed

# Candidates for l2, each to be divided by the number of labelled nodes.
_L2_CANDIDATES = (0.0, 0.5, 5.0)


@dataclass(frozen=True)
class FullBatchSettings(BaseSettings):
    """Hyperparameters, described in docs/classification.md. The defaults are the DR-GCN paper's."""

    dim: int = define_setting(16, ge=1, lt=4096)
    layers: int = define_setting(2, ge=1, lt=9)
    epochs: int = define_setting(50, ge=1)
    lr: float = define_setting(0.01, ge=1e-12)
    l2: float = define_setting(0.0)
    first_l2: float = define_setting(0.0)
    tune: bool = define_setting(False)


class PrunedNetwork(Protocol):
    """A network on the receptive field of the labelled nodes, whose plans are built once.

    Attributes:
        layers: its weights. Their names start with "0." in the first layer.
        keyed_weights: those that have a row for each node or word in use.
    """

    layers: nn.ModuleList
    keyed_weights: set[Tensor]

    def reset_parameters(self) -> None:
        """Draws new weights from torch's default CPU generator, on every device."""

    def compute_logits(self, settings: Any) -> Tensor:
        """Returns [labelled nodes, class_count]."""


class _Trial(NamedTuple):
    error: float
    settings: Any
    held_out_logits: Tensor


def run_epochs(network: PrunedNetwork, targets: Tensor, settings: Any) -> Iterator[Tensor]:
    """Reinitializes `network` and trains it with Adam. Yields its logits before each step.

    `targets` holds class probabilities, [n, class_count]. A row of zeros is held out.
    """
    network.reset_parameters()
    weights, label_count = dict(network.layers.named_parameters()), targets.sum()
    moments = [
        list(allocate_huge_pages((2, *weight.shape), torch.float32, weight.device).zero_())
        for weight in weights.values()
    ]
    lr, step = targets.new_full((1,), settings.lr), targets.new_zeros(1, dtype=torch.int64)
    for epoch in range(settings.epochs):
        with torch.enable_grad():
            logits = network.compute_logits(settings)
            loss = F.cross_entropy(logits, targets, reduction="sum") / label_count
        yield logits.detach()
        gradients = list(torch.autograd.grad(loss, list(weights.values()), materialize_grads=True))
        step += 1
        for (name, weight), state in zip(weights.items(), moments, strict=True):
            l2 = settings.l2 + settings.first_l2 * name.startswith("0.")
            decay, gradient = 0 if name.endswith("bias") else l2, gradients.pop(0).contiguous()
            if epoch == 0 and weight in network.keyed_weights:
                # Zero the rows that only held-out nodes reach.
                weight.detach().mul_(gradient.any(1, keepdim=True))
            ops.optimizer_step_("adam", weight.detach(), gradient, state, lr, step, decay)
    if not loss.isfinite():
        raise KgfastError("Training diverged. Try a lower lr.")


def _run_trial(
    network: PrunedNetwork, targets: Tensor, folds: list[Tensor], settings: Any
) -> _Trial:
    """Returns `settings` with the epoch count of least held-out Brier score."""
    longer, parts = replace(settings, epochs=settings.epochs + 1), []
    for held_out in folds:
        epochs = run_epochs(network, targets.index_fill(0, held_out, 0), longer)
        parts.append(torch.stack([logits[held_out] for logits in epochs][1:]))
    logits = torch.cat(parts, 1)
    error, index = cross_validation.compute_brier_score(logits, targets[torch.cat(folds)]).min(0)
    return _Trial(float(error), replace(settings, epochs=int(index) + 1), logits[index].clone())


class FullBatchClassifier(NodeClassifier):
    """A graph network over node identities.

    Attributes:
        logit_scale: [1], the calibration's factor on the logits.
    """

    supports_edge_weights = False
    is_inductive = True

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.logit_scale: Tensor = nn.Buffer(torch.ones(1))

    @classmethod
    def finalize_settings(
        cls, settings: Any, overrides: Mapping[str, Any], context: NetworkContext
    ) -> Any:
        """Disables tuning if the user has set l2."""
        return replace(settings, tune=False) if settings.l2 or "l2" in overrides else settings

    @abstractmethod
    def _create_network(
        self, context: NetworkContext, node_ids: Tensor, class_count: int
    ) -> PrunedNetwork: ...

    def _propose_variants(self, settings: Any, context: NetworkContext) -> list[Any]:
        """Returns further settings to try, once `settings` has the best l2."""
        return []

    def fit(
        self, context: NetworkContext, node_ids: Tensor, targets: Tensor, seed: int, progress: bool
    ) -> None:
        """Trains new layers. If `settings.tune` is set, `settings` becomes the tuned settings."""
        self.layers = nn.ModuleList()  # a refit frees the previous weights first
        if self.held_out_logits is not None:
            self.settings = replace(self.settings, tune=False)
        self.to(context.device)
        with use_seed(seed):
            network = self._create_network(context, node_ids, targets.shape[1])
            if self.settings.tune and (folds := cross_validation.create_folds(targets, seed)):
                self._tune_settings(network, context, targets, folds)
            for _ in run_epochs(network, targets, self.settings):
                pass
        self.layers = network.layers

    def _tune_settings(
        self, network: PrunedNetwork, context: NetworkContext, targets: Tensor, folds: list[Tensor]
    ) -> None:
        def find_best(trials: list[_Trial], candidates: list[Any]) -> _Trial:
            trials += [_run_trial(network, targets, folds, settings) for settings in candidates]
            return min(trials, key=lambda trial: trial.error)

        best = find_best([], [replace(self.settings, l2=x / len(targets)) for x in _L2_CANDIDATES])
        with_best_l2 = replace(self.settings, l2=best.settings.l2)
        _, self.settings, logits = find_best([best], self._propose_variants(with_best_l2, context))
        self.logit_scale.copy_(
            cross_validation.fit_logit_weights(logits[None], targets[torch.cat(folds)])
        )
        self.held_out_logits = logits * self.logit_scale
