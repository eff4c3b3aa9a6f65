"""DR-GCN, and its ensembles with subtree counts and random walks."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from kgfast.config import define_setting
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification import cross_validation
from kgfast.models.node_classification.gcn_layers import GCNSettings
from kgfast.models.node_classification.rgcn import RGCN
from kgfast.models.node_classification.rwr import RWRClassifier, RWRSettings
from kgfast.models.node_classification.wl import WLClassifier, WLSettings
from kgfast.models.node_model import NodeClassifier

log = logging.getLogger("kgfast")

# A member whose weight is below this fraction of the total is dropped.
_MIN_WEIGHT_FRACTION = 0.02
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class EnsembleSettings(GCNSettings):
    """The network's hyperparameters, and which other members there are."""

    wl: bool = define_setting(False)
    rwr: bool = define_setting(False)


class DRGCN(RGCN):
    """R-GCN with a second aggregation, of text features, in each layer.

    With `wl` or `rwr`, its logits are a weighted sum of the network's and those classifiers'. The
    weights are fitted on the folds, so they need `tune`.

    Attributes:
        members: the other classifiers, by name.
        member_weights: [1 + members], the network's weight first.
    """

    reads_text = True
    default_members: ClassVar[dict[str, bool]] = {"wl": True}

    def __init__(self, settings: EnsembleSettings) -> None:
        super().__init__(settings)
        self.members: Any = nn.ModuleDict()
        self.member_weights: Tensor = nn.Buffer(torch.ones(1))

    @classmethod
    def get_recipes(cls, context: NetworkContext) -> dict[str, Any]:
        recipes = {k: EnsembleSettings(**vars(x)) for k, x in super().get_recipes(context).items()}
        return recipes | {"default": recipes["default"].apply_overrides(cls.default_members)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], settings: Any) -> Self:
        own_state = {name: x for name, x in state.items() if not name.startswith("members.")}
        classifier = super().from_state_dict(own_state, settings)
        classifier.member_weights = state.get("member_weights", classifier.member_weights)
        for name, member in _create_members(settings).items():
            prefix = f"members.{name}."
            tensors = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
            if tensors:
                classifier.members[name] = member.from_state_dict(tensors, member.settings)
        return classifier

    def fit(
        self, context: NetworkContext, node_ids: Tensor, targets: Tensor, seed: int, progress: bool
    ) -> None:
        is_refit = self.held_out_logits is not None
        super().fit(context, node_ids, targets, seed, progress)
        if self.held_out_logits is None:
            return
        members: Any = dict(self.members) if is_refit else _create_members(self.settings)
        for member in members.values():
            member.fit(context, node_ids, targets, seed, progress)
        if is_refit or not members:
            return
        logits = torch.stack([self.held_out_logits, *(x.held_out_logits for x in members.values())])
        held_out = torch.cat(cross_validation.create_folds(targets, seed))
        weights = cross_validation.fit_logit_weights(logits, targets[held_out])
        is_kept = weights >= _MIN_WEIGHT_FRACTION * weights.sum()
        is_kept[0] = True
        self.members.update(
            x for x, keeps in zip(members.items(), is_kept[1:], strict=True) if keeps
        )
        self.member_weights = weights[is_kept]
        shares = zip(["network", *self.members], self.member_weights / weights.sum(), strict=True)
        log.info("Weights by cross-validation: %s.", ", ".join(f"{k} {x:.2f}" for k, x in shares))

    def predict_probabilities(
        self, context: NetworkContext, node_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        results = [super().predict_probabilities(context, node_ids)]
        if not self.members:
            return results[0]
        results += [x.predict_probabilities(context, node_ids) for x in self.members.values()]
        probabilities, has_evidence = map(torch.stack, zip(*results, strict=True))
        logits = probabilities.clamp_(min=_MIN_PROBABILITY).log_()
        return torch.tensordot(self.member_weights, logits, 1).softmax(1), has_evidence.any(0)


class AutoClassifier(DRGCN):
    """Every member that can classify the nodes of a newer graph."""

    default_members: ClassVar[dict[str, bool]] = {"wl": True, "rwr": True}


def _create_members(settings: EnsembleSettings) -> dict[str, NodeClassifier]:
    members = {"wl": WLClassifier(WLSettings(tune=True)), "rwr": RWRClassifier(RWRSettings())}
    return {name: member for name, member in members.items() if getattr(settings, name)}
