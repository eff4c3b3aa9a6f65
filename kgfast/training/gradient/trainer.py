"""The trainer of every model that has a differentiable loss."""

import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import Names
from kgfast.errors import KgfastError
from kgfast.evaluation.sharded_scorer import count_shard_rows, create_sharded_scorer
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.models import GradientModel, GraphContext, ModelSpec
from kgfast.models.link_prediction.defaults import DEFAULT_SHARED_NEGATIVES
from kgfast.runtime import create_progress_bar, resolve_device, use_seed
from kgfast.text.bag_of_words import (
    create_word_bags,
    extract_content_words,
    initialize_word_embeddings,
)
from kgfast.training.checkpoint import compute_fingerprint
from kgfast.training.gradient.loop import TrainingLoop, check_finite
from kgfast.training.gradient.refit import plan_refit
from kgfast.training.gradient.samplers import create_batch_sampler
from kgfast.training.gradient.sharding import build_shard
from kgfast.training.gradient.step_runners import create_step_runner
from kgfast.training.resources.device_selection import select_device
from kgfast.training.resources.memory import check_memory, estimate_bytes
from kgfast.training.trainer import FitResult, RunOptions
from kgfast.training.validation import Validator
from kgfast.training.warm_start import copy_start_weights

log = logging.getLogger("kgfast")


class GradientTrainer:
    """A `LinkTrainer` for `GradientModel`s. Under torchrun, each process trains one shard."""

    def fit_model(
        self,
        spec: ModelSpec,
        config: Any,
        context: GraphContext,
        validator: Validator | None,
        options: RunOptions,
    ) -> FitResult:
        """Trains a new model, or continues that of `options.checkpoint` or `options.start`."""
        graph, group, checkpoint = context.graph, options.group, options.checkpoint
        config = _adapt_config(spec, config, graph, group.size)
        has_text = "descriptions" in spec.capabilities
        words, text_inputs = (
            _create_text_inputs(spec, config, context, options) if has_text else (None, ())
        )
        if group.size > 1:
            _check_same_job(spec, config, graph, options)
        elif options.selects_device and checkpoint and checkpoint.device_type:
            options = replace(options, device=resolve_device(checkpoint.device_type))
        elif options.selects_device:
            estimate = partial(estimate_bytes, spec, config, graph, text_inputs)
            options = replace(options, device=select_device(len(graph.train), estimate))
        check_memory(spec, config, graph, options.device, text_inputs, group.size)
        with use_seed(options.seed, options.device):
            sampler = create_batch_sampler(graph, config, options.seed, options.device)
            sizes = count_shard_rows(group, context.entity_count), context.relation_count
            network = build_shard(partial(spec.model_class, *sizes, config, *text_inputs), options)
            frozen_rows = None
            if options.start is not None:
                copied_rows = copy_start_weights(network, graph, words, options.start, group)
                frozen_rows = copied_rows if options.freeze else None

            def validate(validator: Validator) -> float:
                scorer = create_sharded_scorer(network, context, group)
                return validator.compute_mrr(scorer, config.valid_triples)

            runner = create_step_runner(network, sampler, context, group, frozen_rows)
            loop = TrainingLoop(
                runner, partial(validate, validator) if validator else None, options
            )
            if checkpoint is not None:
                fingerprint = compute_fingerprint(
                    graph, *(text_inputs[0][:3] if text_inputs else ())
                )
                run = {"seed": options.seed, "data": fingerprint, "freeze": options.freeze}
                if progress := checkpoint.begin_run(network, run, group, context.entity_count):
                    loop.restore_state(progress, checkpoint.read_tensor)
            return FitResult(network, loop.run_epochs(), words)

    def refit_model(
        self,
        network: GradientModel,
        model: Model,
        merged_graph: KnowledgeGraph,
        options: RunOptions,
    ) -> GradientModel:
        """Continues training `network` in place, with a new optimizer state, and returns it.

        An inductive model reads the merged graph as it is, and trains only for a new relation.
        """
        if "inductive" in network.capabilities and merged_graph.has_same_relations(model.graph):
            return network
        settings, group, frozen_rows = network.settings, options.group, None
        device = next(network.parameters()).device
        graph, overrides = plan_refit(model.graph, merged_graph, model.training, options.seed)
        if options.freeze and options.start:
            frozen_rows = copy_start_weights(network, graph, model.words, options.start, group)
        context = GraphContext(merged_graph, model.context.descriptions)
        network.settings = replace(settings, **overrides)
        try:
            with (
                use_seed(options.seed + group.rank, device),
                create_progress_bar(options.progress) as bar,
            ):
                sampler = create_batch_sampler(graph, network.settings, options.seed, device)
                runner = create_step_runner(network, sampler, context, group, frozen_rows)
                task = bar.add_task("refitting", total=overrides["epochs"] * sampler.batch_count)
                report_batches, epochs = partial(bar.advance, task), range(overrides["epochs"])
                check_finite(runner, sum(runner.run_epoch(report_batches) for _ in epochs))
        finally:
            network.settings = settings
            network.eval().zero_grad(set_to_none=True)
        return network


def _adapt_config(spec: ModelSpec, config: Any, graph: KnowledgeGraph, process_count: int) -> Any:
    """Returns `config` with the changes that sharding and candidate sets require."""
    if process_count > 1 and "sharding" not in spec.capabilities:
        raise KgfastError(f"{spec.name} needs one process. Run this without torchrun.")
    if process_count > 1 and not config.shared_negatives:
        config = replace(config, shared_negatives=DEFAULT_SHARED_NEGATIVES)
        log.info(
            "Shards need a sampled softmax, so shared_negatives is %d.", config.shared_negatives
        )
    if config.batches_per_step > 1 and not config.shared_negatives:
        log.info("Without shared_negatives, each step has one batch.")
    if graph.candidates is None:
        return config
    if config.shared_negatives and not config.scores_all_entities:
        raise KgfastError("With shared negatives, candidates need the softmax loss.")
    if config.label_smoothing:
        log.info("Label smoothing would favour entities that are not candidates, so it is off.")
    return replace(config, label_smoothing=0.0)


def _create_text_inputs(
    spec: ModelSpec, config: Any, context: GraphContext, options: RunOptions
) -> tuple[Names, tuple[Any, ...]]:
    """Returns the vocabulary, and the constructor's word counts and initial word embeddings."""
    if context.descriptions is None:
        raise KgfastError(f"{spec.name} needs descriptions. Pass `descriptions`.")
    words = extract_content_words(context.descriptions)
    if len(words.ids) == 0:
        raise KgfastError("The descriptions have no words but stop words.")
    path = None if options.word_vectors is None else Path(options.word_vectors).expanduser()
    embeddings = initialize_word_embeddings(words, config.dim, config.word_init, path, options.seed)
    return words.names, (create_word_bags(words, context.entity_count), embeddings)


def _check_same_job(
    spec: ModelSpec, config: Any, graph: KnowledgeGraph, options: RunOptions
) -> None:
    """Processes that differ would exchange mismatched messages, or train on a mixture."""
    options.group.check_equal(
        {
            "`seed`": options.seed,
            "data": f"{len(graph.train):,} training triples with fingerprint "
            + compute_fingerprint(graph, torch.from_numpy(graph.test)),
            "`model`": spec.name,
            **{f"setting {name}": value for name, value in asdict(config).items()},
            "`checkpoint`": "none" if options.checkpoint is None else "a directory",
            "`start`": "none" if options.start is None else "a model",
            "`stop_after`": options.stop_after,
            "`freeze`": options.freeze,
        }
    )
