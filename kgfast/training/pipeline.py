"""The stages of `train`: fit, calibrate, test, refit and save a link predictor."""

import logging
import time
from dataclasses import dataclass, replace
from typing import Any

from kgfast.data.rows import Ids
from kgfast.evaluation.calibration import (
    compute_calibration_metrics,
    fit_calibration,
    read_negatives,
)
from kgfast.evaluation.calibration_model import Calibration
from kgfast.evaluation.ranking_metrics import compute_triple_ranks, summarize_ranks
from kgfast.evaluation.scorers import create_relation_scorer
from kgfast.evaluation.sharded_scorer import create_sharded_scorer
from kgfast.evaluation.stored_results import StoredResults, collect_stored_results
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.models import ModelSpec, Predictor
from kgfast.training.gradient.sharding import gather_model
from kgfast.training.graph_preparation import PreparedData, create_context, merge_held_out
from kgfast.training.output import OutputDirectory, Result
from kgfast.training.resources.snapshots import create_snapshot
from kgfast.training.trainer import LinkTrainer, RunOptions, get_trainer
from kgfast.training.validation import create_validator
from kgfast.training.warm_start import get_initial_rates

log = logging.getLogger("kgfast")


@dataclass
class TrainResult(Result[Model]):
    """The result of `train` and `update`.

    `test` is None without test triples, and after a signal. Under torchrun, only the first process
    has the whole model and saves it.

    Attributes:
        interrupted: whether a signal ended the run early.
    """

    interrupted: bool


def run_pipeline(
    spec: ModelSpec,
    config: Any,
    data: PreparedData,
    recipe_name: str,
    options: RunOptions,
    output: OutputDirectory,
) -> TrainResult:
    """Trains a model with the trainer of `spec`, and runs the later stages on it.

    Once training has produced a model, it is saved even if a later stage fails.
    """
    graph, context = data.dataset.graph, create_context(spec, config, data.dataset, options)
    valid_negatives, test_negatives = (read_negatives(data.dataset, s) for s in ("valid", "test"))
    trainer, validator = get_trainer(spec.trainer), create_validator(graph)
    start_time = time.perf_counter()
    shard, record, words = trainer.fit_model(spec, config, context, validator, options)
    seconds = {"train": time.perf_counter() - start_time}
    training = {
        "recipe": recipe_name,
        "seed": options.seed,
        "warm": options.start is not None,
        "generated_splits": data.generated_splits,
        "candidate_rule": data.candidate_rule,
        **({"run_id": options.checkpoint.run_id} if options.checkpoint else {}),
        **vars(record),
    }
    if member := shard.get_gradient_model():
        training["initial_rates"] = get_initial_rates(member, options.start)
    network = gather_model(shard, options.group, context.entity_count)
    model = Model(spec.name, network, graph, training, words, inherited=data.inherited)
    model.context = context
    result, is_finished = TrainResult(model, None, seconds, None, record.interrupted), False
    try:
        try:
            if not record.interrupted:
                model.calibration = _calibrate_model(model, shard, valid_negatives, options)
                if data.refit_splits:
                    _refit_model(result, shard, trainer, data.refit_splits, test_negatives, options)
                is_finished = True
        finally:
            if options.group.rank == 0:
                result.out = output.save(result.model, _describe_model(result.model), is_finished)
        if result.test is None and is_finished:
            _test_model(result, shard, test_negatives, options)
    except KeyboardInterrupt:
        result.interrupted, result.out = True, output.saved_directory
    return result


def _calibrate_model(
    model: Model, shard: Predictor, negatives: Ids | None, options: RunOptions
) -> Calibration | None:
    """A warm start keeps the old calibration without validation triples, or without negatives if
    that was fitted on negatives, so that its probabilities keep their meaning."""
    inherited = None
    if (start := options.start) and start.calibration:
        indices = start.graph.relations.get_indices(model.graph.relations.ids)
        inherited = start.calibration.select_relations(indices)
        if inherited.on_negatives and negatives is None:
            return inherited
    scorer = create_sharded_scorer(shard, model.context, options.group)
    return fit_calibration(model.graph, scorer, negatives) or inherited


def _test_model(
    result: TrainResult,
    shard: Predictor,
    negatives: Ids | None,
    options: RunOptions,
    stores_results: bool = False,
) -> StoredResults | None:
    """Sets `result.test`. `shard` is this process's part of `result.model`, or all of it.

    With `stores_results`, the first process returns what `evaluate` needs after a refit.
    """
    model, graph, start_time = result.model, result.model.graph, time.perf_counter()
    if len(graph.test) == 0:
        return None
    is_first_process = options.group.rank == 0
    scorers = (
        create_sharded_scorer(shard, model.context, options.group),
        create_relation_scorer(model.network) if is_first_process else None,
    )
    known = graph.get_incident_triples(graph.test[:, ::2], *graph.splits.values(), model.inherited)
    ranks = compute_triple_ranks(graph, *scorers, graph.test, known)
    result.test = summarize_ranks(graph, graph.test, ranks, graph.relations.ids)
    result.seconds["evaluate"] = time.perf_counter() - start_time
    if is_first_process and model.calibration and negatives is not None:
        result.test["calibration"] = compute_calibration_metrics(
            graph, model.create_scorer(), model.calibration, graph.test, negatives
        )
    raw_ranks = compute_triple_ranks(graph, *scorers, graph.test, None) if stores_results else None
    if raw_ranks is None or not is_first_process:
        return None
    return collect_stored_results(
        graph, model.create_scorer(), model.calibration, ranks, raw_ranks, negatives
    )


def _refit_model(
    result: TrainResult,
    shard: Predictor,
    trainer: LinkTrainer,
    split_names: list[str],
    test_negatives: Ids | None,
    options: RunOptions,
) -> None:
    """Trains `shard` on the named splits too, and replaces `result.model`.

    The calibration and any ensemble weights stay as they were fitted. On any error, `shard` gets
    its weights back.
    """
    start_time, model, stored_results = time.perf_counter(), result.model, None
    if "test" in split_names:
        stored_results = _test_model(result, shard, test_negatives, options, stores_results=True)
    graph = merge_held_out(model, split_names, options.start)
    weights = create_snapshot(shard.state_dict())
    try:
        refitted = trainer.refit_model(shard, model, graph, options)
        result.model = replace(
            model,
            network=gather_model(refitted, options.group, len(graph.entities)),
            graph=graph,
            training=model.training | {"refit": True, "generated_splits": []},
            stored_results=stored_results,
        )
    except FloatingPointError:
        log.warning("The refit diverged, so the model has not learned the held-out triples.")
    finally:
        if result.model is model:
            shard.load_state_dict(weights)
    result.seconds["refit"] = time.perf_counter() - start_time - result.seconds.get("evaluate", 0)


def _describe_model(model: Model) -> str:
    if model.training.get("refit"):
        return "the model, refitted on the held-out triples,"
    epoch = model.training["kept_epoch"]
    return f"the weights of epoch {epoch}" if epoch else "the model"
