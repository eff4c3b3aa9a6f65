"""The trainer of PRA. Each relation and each inverse is a separate task for a thread pool."""

import logging
import math
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from threading import Event

import numpy as np
import torch

from kgfast.data.graph import KnowledgeGraph
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.link_predictor import Model
from kgfast.models import PRA, GraphContext, ModelSpec
from kgfast.models.lbfgs import limit_blas_threads
from kgfast.models.paths import pra
from kgfast.models.paths.features import get_independent_features
from kgfast.models.paths.pra import PRASettings
from kgfast.models.paths.ranker import stack_rankers
from kgfast.runtime import create_progress_bar, use_threads
from kgfast.training.trainer import FitResult, RunOptions, TrainingRecord
from kgfast.training.validation import Validator

log = logging.getLogger("kgfast")


class PathTrainer:
    """The `LinkTrainer` of PRA. It has no epochs, and so needs no validator."""

    def fit_model(
        self,
        spec: ModelSpec,
        config: PRASettings,
        context: GraphContext,
        validator: Validator | None,
        options: RunOptions,
    ) -> FitResult:
        """Finds and weighs paths for every relation and inverse. See `Trainer.fit_model`."""
        if options.checkpoint or options.stop_after or options.freeze:
            raise KgfastError("PRA has no epochs or vectors, so cannot stop, resume or freeze.")
        return FitResult(fit_path_model(context, config, options), TrainingRecord())

    def refit_model(
        self, network: PRA, model: Model, merged_graph: KnowledgeGraph, options: RunOptions
    ) -> PRA:
        """Fits a new model only if `merged_graph` adds a relation, since paths name no entities."""
        if merged_graph.has_same_relations(model.graph):
            return network
        return fit_path_model(GraphContext(merged_graph), network.settings, options)


def fit_path_model(context: GraphContext, settings: PRASettings, options: RunOptions) -> PRA:
    """Fits a ranker for each relation and inverse in `context`, on torch's thread count.

    Raises:
        TimeoutError: at `options.deadline`.
    """
    if options.group.size > 1:
        raise KgfastError("Paths and text need one process. Run this without torchrun.")
    if context.graph.weights is not None:
        raise KgfastError(
            "PRA cannot use the triples' weights. Pass `weighted=False` to ignore them."
        )
    triples = context.with_inverses(context.triples)
    counts = np.bincount(triples[:, 1], minlength=2 * context.relation_count)
    tasks = np.split(triples[np.argsort(triples[:, 1], kind="stable")], counts.cumsum()[:-1])
    # Builds the cached structures here, or each thread would build its own.
    _ = context.relation_index, context.tail_index, get_independent_features(context)
    pool, is_cancelled = ThreadPoolExecutor(torch.get_num_threads()), Event()

    def check_cancelled() -> None:
        if is_cancelled.is_set():  # KeyboardInterrupt reaches only the main thread
            raise CancelledError

    fit = partial(
        pra.fit_relation, context, settings, options.seed, check_cancelled=check_cancelled
    )
    try:
        with use_threads(1), limit_blas_threads(), create_progress_bar(options.progress) as bar:
            timeout = None if options.deadline == math.inf else options.deadline - time.monotonic()
            results = pool.map(fit, tasks, timeout=timeout)
            if options.progress and bar.disable:
                log.info("Finding and weighing paths for %d relations.", context.relation_count)
            rankers = list(bar.track(results, len(tasks), description="finding and weighing paths"))
    finally:
        is_cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)
    return PRA(context.entity_count, context.relation_count, settings, stack_rankers(rankers))
