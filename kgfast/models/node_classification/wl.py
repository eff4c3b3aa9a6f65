"""Node classification by ridge regression on Weisfeiler-Lehman subtree counts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from kgfast.config import BaseSettings, define_setting
from kgfast.data.rows import Ids
from kgfast.models.lbfgs import minimize_lbfgs
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification import cross_validation
from kgfast.models.node_classification.wl_features import Neighbourhoods, SubtreeCounter
from kgfast.models.node_model import NodeClassifier

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Tuning tries these (depth, inverses), the cheapest first, with each penalty.
_SHAPE_CANDIDATES = ((1, True), (2, False), (3, False), (2, True), (3, True))
_L2_CANDIDATES = (0.03, 0.2, 1.0)
_MAX_TUNING_SIZE, _SAMPLE_SIZE = 1000, 200
# Limits on the summed neighbourhood sizes of the labelled nodes, and of all nodes.
_MAX_TRAINING_MEMBERS, _MAX_PREDICTION_MEMBERS = 2**22, 2**26
_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class WLSettings(BaseSettings):
    """Hyperparameters, described in docs/classification.md."""

    depth: int = define_setting(2, ge=1, lt=7)
    inverses: bool = define_setting(True)
    idf: bool = define_setting(False)
    l2: float = define_setting(0.2, ge=1e-6)
    tune: bool = define_setting(False)


class WLClassifier(NodeClassifier):
    """A node has evidence if its neighbourhood has a named node that training saw.

    Attributes:
        shape: [2], the `depth` and `inverses` that tuning chose.
        named_nodes: the nodes whose ids are part of subtree codes.
        codes, code_weights: [features], the sorted codes and their weights in the features.
        weights, bias: [features, class_count] and [class_count], which give calibrated logits.
    """

    supports_edge_weights = False
    is_inductive = True
    _logit_scale = 5.0  # without folds to fit it on

    @classmethod
    def get_recipes(cls, context: NetworkContext) -> dict[str, WLSettings]:
        return {"default": WLSettings(tune=True), "paper": WLSettings(depth=3, inverses=False)}

    @classmethod
    def finalize_settings(
        cls, settings: WLSettings, overrides: Mapping[str, Any], context: NetworkContext
    ) -> WLSettings:
        """Disables tuning if the user has set anything that it would choose."""
        return replace(settings, tune=False) if overrides.keys() - {"tune"} else settings

    def fit(
        self, context: NetworkContext, node_ids: Tensor, targets: Tensor, seed: int, progress: bool
    ) -> None:
        roots, targets = node_ids.cpu().numpy(), targets.cpu()
        is_refit = self.held_out_logits is not None
        folds = [] if is_refit else cross_validation.create_folds(targets, seed)
        if self.settings.tune and folds:
            self.settings = _tune_settings(context, roots, targets, seed)
        neighbourhoods = _get_neighbourhoods(context, self.settings)
        named_nodes, codes, counts = _count_subtrees(neighbourhoods, roots)
        code_weights = _compute_code_weights(counts, self.settings.idf)
        features, l2 = _normalize_counts(counts, code_weights), self.settings.l2
        kernel = _create_kernel(features)
        if folds:
            logits = torch.cat([_predict_fold(kernel, targets, fold, l2) for fold in folds])
            scale = cross_validation.fit_logit_weights(logits[None], targets[torch.cat(folds)])
            self._logit_scale = float(scale)
            self.held_out_logits = (scale * logits).to(context.device)
        duals = self._logit_scale * _fit_ridge(kernel, targets.numpy(), l2)
        weights, bias = features.T @ duals, duals.sum(0)
        arrays = {"named_nodes": named_nodes, "codes": codes, "code_weights": code_weights}
        arrays["shape"] = np.array([self.settings.depth, self.settings.inverses])
        for name, array in (arrays | {"weights": weights, "bias": bias}).items():
            setattr(self, name, nn.Buffer(torch.from_numpy(array)))

    def predict_probabilities(
        self, context: NetworkContext, node_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        state = {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}
        settings = WLSettings(int(state["shape"][0]), bool(state["shape"][1]))
        counter = SubtreeCounter(_get_neighbourhoods(context, settings), state["named_nodes"])
        matrices, logits, has_evidence = counter.create_code_matrices(state["codes"]), [], []
        is_named = counter.find_named_codes(state["codes"]).astype(np.float32)
        for roots in node_ids.cpu().split(_CHUNK_SIZE):
            counts = counter.count_codes(roots.numpy(), matrices)
            has_evidence.append(counts @ is_named > 0)
            logits.append(_normalize_counts(counts, state["code_weights"]) @ state["weights"])
        probabilities = torch.from_numpy(np.concatenate(logits) + state["bias"]).softmax(1)
        evidence = torch.from_numpy(np.concatenate(has_evidence))
        return probabilities.to(node_ids.device), evidence.to(node_ids.device)


def _get_neighbourhoods(context: NetworkContext, settings: WLSettings) -> Neighbourhoods:
    network = context.network
    relation_count = 1 if network.relations is None else len(network.relations)

    def create_neighbourhoods() -> Neighbourhoods:
        adjacency = network.build_adjacency(False, inverses=network.relations is not None)
        return Neighbourhoods(adjacency, relation_count * (1 + settings.inverses))

    cached = context.get_cached(f"neighbourhoods {settings.inverses}", create_neighbourhoods)
    return cached.with_depth(settings.depth)


def _count_subtrees(neighbourhoods: Neighbourhoods, roots: Ids) -> tuple[Ids, Ids, "csr_array"]:
    """Returns the named nodes, the codes, and the counts [roots, codes]."""
    named_nodes = neighbourhoods.find_shared_nodes(roots)
    counter = SubtreeCounter(neighbourhoods, named_nodes)
    codes = counter.find_codes(roots)
    counts = counter.count_codes(roots, counter.create_code_matrices(codes))
    is_shared = np.bincount(counts.indices, minlength=len(codes)) > 1
    return named_nodes, codes[is_shared], counts[:, is_shared]


def _compute_code_weights(counts: "csr_array", uses_idf: bool) -> np.ndarray:
    frequencies = np.bincount(counts.indices, minlength=counts.shape[1])
    return (1 + uses_idf * np.log(counts.shape[0] / frequencies)).astype(np.float32)


def _normalize_counts(counts: "csr_array", code_weights: np.ndarray) -> "csr_array":
    """Returns log(1 + count) * weight, in rows of unit length."""
    features = counts.copy()
    features.data = np.log1p(features.data) * code_weights[features.indices]
    squares = type(features)(
        (np.square(features.data), features.indices, features.indptr), features.shape
    )
    features.data /= np.sqrt(squares.sum(1)).repeat(np.diff(features.indptr))
    return features


def _create_kernel(features: "csr_array") -> Any:
    """Returns `features @ features.T`: as a matrix if that is small, or else as an operator."""
    from scipy.sparse.linalg import aslinearoperator

    if features.shape[0] <= _MAX_TUNING_SIZE:
        return (features @ features.T).toarray()
    return aslinearoperator(features) @ aslinearoperator(features.T.tocsr())


def _fit_ridge(kernel: Any, targets: np.ndarray, l2: float) -> np.ndarray:
    """Returns the dual solution, shaped like `targets`. A row of zeros there is held out."""
    is_labelled = targets.any(1, keepdims=True)

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        duals = flat.reshape(targets.shape)
        products = is_labelled * (kernel @ duals.astype(np.float32) + duals.sum(0)) + l2 * duals
        return float((duals * (products / 2 - targets)).sum()), (products - targets).ravel()

    duals = minimize_lbfgs(compute_loss, np.zeros(targets.size), maxiter=100, ftol=1e-6)
    return duals.reshape(targets.shape).astype(np.float32)


def _predict_fold(kernel: Any, targets: Tensor, held_out: Tensor, l2: float) -> Tensor:
    duals = _fit_ridge(kernel, targets.index_fill(0, held_out, 0).numpy(), l2)
    return torch.from_numpy(kernel @ duals + duals.sum(0))[held_out]


def _tune_settings(context: NetworkContext, roots: Ids, targets: Tensor, seed: int) -> WLSettings:
    """Returns the cheapest shape whose error is within one standard error of the least."""
    rng, node_count = np.random.default_rng(seed), len(context.network.nodes)
    results: dict[WLSettings, np.ndarray] = {}
    rows = rng.permutation(len(roots))[:_MAX_TUNING_SIZE]
    samples = roots[rows[:_SAMPLE_SIZE]], rng.integers(node_count, size=_SAMPLE_SIZE)
    for depth, inverses in _SHAPE_CANDIDATES:
        neighbourhoods = _get_neighbourhoods(context, WLSettings(depth, inverses))
        root_size, node_size = map(neighbourhoods.estimate_size, samples)
        if results and (
            root_size * len(roots) > _MAX_TRAINING_MEMBERS
            or node_size * node_count > _MAX_PREDICTION_MEMBERS
        ):
            continue
        counts = _count_subtrees(neighbourhoods, roots[rows])[2]
        errors = _compute_leave_one_out_errors(counts, targets[rows].double())
        best_options = min(errors, key=lambda options: errors[options].mean())
        results[WLSettings(depth, inverses, *best_options, tune=True)] = errors[best_options]
    least = min(results.values(), key=np.mean)
    return next(
        settings
        for settings, node_errors in results.items()
        if (node_errors - least).mean() <= (node_errors - least).std() / len(rows) ** 0.5
    )


def _compute_leave_one_out_errors(
    counts: "csr_array", targets: Tensor
) -> dict[tuple[bool, float], np.ndarray]:
    """Returns each node's Brier score by (idf, l2). Ridge regression has them in closed form."""
    errors = {}
    for uses_idf in (False, True):
        kernel = _create_kernel(_normalize_counts(counts, _compute_code_weights(counts, uses_idf)))
        values, vectors = torch.linalg.eigh(torch.from_numpy(kernel).double() + 1)
        for l2 in _L2_CANDIDATES:
            inverse = (vectors / (values + l2)) @ vectors.T
            logits = targets - inverse @ targets / inverse.diagonal()[:, None]
            scale = cross_validation.fit_logit_weights(logits[None], targets)
            node_errors = cross_validation.compute_brier_score(
                scale * logits[:, None], targets[:, None]
            )
            errors[uses_idf, l2] = node_errors.numpy()
    return errors
