"""The trainer of a blend: it fits the members, and then their weights on the validation triples."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.rows import AnswerIndex, Ids, isin_rows
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.models import Blend, GraphContext, ModelSpec, get_model_spec
from kgfast.models.link_prediction.blend import BlendSettings, compute_features, get_member_class
from kgfast.models.link_prediction.text_similarity import TextSimilarity
from kgfast.models.paths.objective import RowLoss, create_linear_objective, minimize_regularized
from kgfast.training.path_trainer import PathTrainer, fit_path_model
from kgfast.training.resources.memory import check_memory
from kgfast.training.trainer import FitResult, RunOptions, TrainingRecord, get_trainer
from kgfast.training.validation import Validator

log = logging.getLogger("kgfast")

_MAX_QUERY_COUNT = 1000  # for each relation and each inverse
_HARD_NEGATIVE_COUNT, _RANDOM_NEGATIVE_COUNT = 96, 32
_MAX_CHUNK_SCORES = 2**22
# The L2 penalty on the distance from one relation's weights to those of all relations together.
_RELATION_L2 = 10.0

# Features [queries, rows, features], and the `RowLoss` counts [queries, rows].
_Examples = tuple[np.ndarray, np.ndarray]


class EnsembleTrainer:
    """The `LinkTrainer` of a blend."""

    def fit_model(
        self,
        spec: ModelSpec,
        config: BlendSettings,
        context: GraphContext,
        validator: Validator | None,
        options: RunOptions,
    ) -> FitResult:
        """Fits the paths, the embeddings and the weights. See `Trainer.fit_model`.

        An interrupt while the embeddings train keeps their best epoch, and still fits the weights.
        Without validation triples, the weights are those of `options.start`.
        """
        graph, start, pretrained = context.graph, options.start, options.pretrained
        if len(graph.valid) == 0 and start is None:
            raise KgfastError("A blend needs validation triples to fit its weights.")
        if start and start.network.text and config.text and context.descriptions is None:
            raise KgfastError("This blend reads text. Pass `descriptions`, of old entities too.")
        if pretrained is not None and (options.checkpoint or options.stop_after):
            log.warning("With `vectors` there are no epochs, so no checkpoint or early stop.")
        member_spec = get_model_spec(config.vectors)
        if pretrained is None:  # fail before the paths are fitted
            check_memory(member_spec, config.of_vectors, graph, options.device)
        paths = fit_path_model(context, config.of_paths, options)
        if pretrained is None:
            embeddings, record, _ = get_trainer(member_spec.trainer).fit_model(
                member_spec, config.of_vectors, context, validator, options
            )
        else:
            embeddings = copy.deepcopy(pretrained.network)  # a refit changes the weights in place
            record = TrainingRecord(*(pretrained.training[x] for x in ("history", "kept_epoch")))
        texts = context.descriptions
        similarity = None if texts is None else TextSimilarity.from_descriptions(texts)
        config = replace(config, of_vectors=embeddings.settings)
        blend = Blend(config, embeddings, paths, similarity).eval()
        if len(graph.valid):
            _fit_weights(blend, context, options.seed)
        elif start is not None:
            _copy_weights(blend, start, graph)
        return FitResult(blend, record)

    def refit_model(
        self, network: Blend, model: Model, merged_graph: KnowledgeGraph, options: RunOptions
    ) -> Blend:
        """Refits both members, and keeps the weights. See `LinkTrainer.refit_model`."""
        arguments = model, merged_graph, options
        embeddings = get_trainer(network.vectors.trainer_key).refit_model(
            network.vectors, *arguments
        )
        paths = PathTrainer().refit_model(network.paths, *arguments)
        blend = Blend(network.settings, embeddings, paths, network.text)
        blend.weights.copy_(network.weights)
        return blend.eval()


def resolve_pretrained(
    model: Model, graph: KnowledgeGraph, config: BlendSettings, overrides: Mapping[str, Any]
) -> tuple[BlendSettings, Model | None]:
    """Checks that the trained `model` can be the embedding member of a blend on `graph`.

    Args:
        config: the blend's settings.
        overrides: the user's changes to them, which must not be settings of `model`.

    Returns:
        `config` with the name and settings of `model`, and `model`. If its refit has trained on the
        held-out triples of `graph`, None replaces it, and the member is trained again.
    """
    get_member_class(model.kind)
    for name in overrides.keys() & vars(model.network.settings):
        raise KgfastError(f"The `vectors` model is already trained, so {name} cannot change.")
    config = replace(config, vectors=model.kind, of_vectors=model.network.settings)
    other = model.graph
    has_same_entities = other.entities.ids.equals(graph.entities.ids)
    if has_same_entities and other.relations.ids.equals(graph.relations.ids):
        held_out = np.concatenate([graph.valid, graph.test])
        has_seen_held_out = (
            isin_rows(held_out, model.inherited).any() or isin_rows(graph.test, other.valid).any()
        )
        if np.array_equal(other.train, graph.train) and not has_seen_held_out:
            return config, model
        is_reproducible = model.training.get("refit") and not model.training.get("warm")
        if is_reproducible and np.array_equal(
            other.with_merged_splits().train, graph.with_merged_splits().train
        ):
            log.warning(
                "The `vectors` model has learned the held-out triples, which the blend's weights "
                "and metrics need unseen, so it is trained again without them. To avoid this, "
                "train it with `refit=False`."
            )
            return config, None
    raise KgfastError(
        "The `vectors` model was trained on other triples, so none are known to be new to it. "
        "Train it with `refit=False`, on the same data and `seed`."
    )


def _copy_weights(blend: Blend, start: Model, graph: KnowledgeGraph) -> None:
    """Matches relations by name. Those that `start` lacks get the mean of its weights."""
    source = start.network.get_buffer("weights").cpu()
    if blend.weights.shape[1] != source.shape[1]:
        raise KgfastError("Without validation triples, a blend cannot start or stop using text.")
    indices = start.graph.relations.get_indices(graph.relations.ids)
    blend.weights[:] = source[np.append(indices, indices + len(start.graph.relations))]
    blend.weights[torch.tensor(indices < 0).repeat(2)] = source.mean(0)


def _fit_weights(blend: Blend, context: GraphContext, seed: int) -> None:
    """Fits weights for all relations together, then each relation's own with those as prior."""
    graph, rng = context.graph, np.random.default_rng(seed)
    queries = rng.permutation(graph.with_inverses(graph.valid))
    known = AnswerIndex(graph.with_inverses(np.concatenate([graph.train, graph.valid])))
    chunk_size, examples = max(1, _MAX_CHUNK_SCORES // blend.entity_count), {}
    for relation in np.unique(queries[:, 1]).tolist():
        triples = queries[queries[:, 1] == relation][:_MAX_QUERY_COUNT]
        chunks = np.split(triples, range(chunk_size, len(triples), chunk_size))
        examples[relation] = _concatenate_examples(
            [_sample_examples(blend, context, chunk, known, rng) for chunk in chunks]
        )
    prior = np.zeros(blend.weights.shape[1])
    prior[:2] = 0.5
    shared = _fit_softmax(*_concatenate_examples(list(examples.values())), prior, 1.0)
    blend.weights[:] = torch.from_numpy(shared)
    for relation, (features, counts) in examples.items():
        weights = _fit_softmax(features, counts, shared, _RELATION_L2)
        blend.weights[relation] = torch.from_numpy(weights)


def _concatenate_examples(chunks: list[_Examples]) -> _Examples:
    features, counts = map(np.concatenate, zip(*chunks, strict=True))
    return features, counts


def _sample_examples(
    blend: Blend, context: GraphContext, triples: Ids, known: AnswerIndex, rng: np.random.Generator
) -> _Examples:
    """Each of `triples`, which share a relation, gets rows for its tail and for negatives."""
    heads, relation, entity_count = triples[:, 0], int(triples[0, 1]), blend.entity_count
    log_probabilities = blend.compute_log_probabilities(context, heads, relation)
    similarities, answers = blend.compute_similarities(heads), known.get_answers(triples[:, :2])
    hardness = torch.logaddexp(*log_probabilities) + 4 * sum(similarities)
    hardness[answers.get_row_ids(), answers.ids] = -torch.inf
    if (candidates := context.graph.candidates) is not None:
        hardness[:, torch.tensor(~candidates.create_relation_mask(relation))] = -torch.inf
    hardest = hardness.topk(min(_HARD_NEGATIVE_COUNT, entity_count))
    hardness.scatter_(1, hardest.indices, -torch.inf)
    sampled = torch.from_numpy(
        rng.integers(entity_count, size=(len(heads), _RANDOM_NEGATIVE_COUNT))
    )
    ids = torch.cat([torch.tensor(triples[:, 2:]), hardest.indices, sampled], 1)
    sampled_counts = hardness.gather(1, sampled).isfinite() * (
        entity_count / _RANDOM_NEGATIVE_COUNT
    )
    # A count of 0 marks the answer, so an excluded negative gets a negligible positive count.
    counts = torch.cat([hardest.values.isfinite(), sampled_counts], 1).clamp(min=1e-30)
    features = compute_features(
        log_probabilities.gather(2, ids.expand(2, -1, -1)), [x.gather(1, ids) for x in similarities]
    )
    return torch.stack(features, 2).numpy(), torch.nn.functional.pad(counts, (1, 0)).numpy()


def _fit_softmax(
    features: np.ndarray, counts: np.ndarray, prior: np.ndarray, l2: float
) -> np.ndarray:
    loss = RowLoss("softmax", np.arange(len(counts) + 1) * counts.shape[1], counts.ravel())
    objective = create_linear_objective(loss, [features.reshape(counts.size, -1)])
    curvatures = np.full(len(prior), float(len(counts)))
    return prior + minimize_regularized(
        lambda x: objective(prior + x), 0 * prior, l2, curvatures, 50
    )
