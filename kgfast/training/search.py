"""Hyperparameter search by validation MRR, with Optuna's TPE sampler."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import optuna

from kgfast.config import SearchRange
from kgfast.errors import KgfastError
from kgfast.evaluation.scorers import create_entity_scorer
from kgfast.models import GraphContext, ModelSpec
from kgfast.training.trainer import RunOptions, get_trainer
from kgfast.training.validation import create_validator

log = logging.getLogger("kgfast")

_MAX_VALIDATION_TRIPLE_COUNT = 5000


def search_hyperparameters(
    spec: ModelSpec,
    config: Any,
    search_space: Mapping[str, SearchRange],
    context: GraphContext,
    trial_count: int | None,
    options: RunOptions,
) -> list[dict[str, Any]]:
    """Trains models until `trial_count` trials, `options.deadline` or an interrupt.

    Args:
        config: the first trial, and the centre of each range in `search_space`.

    Returns:
        The "valid_mrr" and the searched "settings" of each finished trial. There is at least one.
    """
    if (validator := create_validator(context.graph)) is None:
        raise KgfastError("Tuning needs validation triples, and there are none.")
    trainer, trials = get_trainer(spec.trainer), list[dict[str, Any]]()

    def run_trial(trial: optuna.Trial) -> float:
        values = {name: getattr(config, name) for name in search_space}
        if trials:
            values = {n: _suggest_value(trial, n, x, search_space[n]) for n, x in values.items()}
        try:
            network, record, _ = trainer.fit_model(
                spec, config.apply_overrides(values), context, validator, options
            )
        except KgfastError as error:  # such as a learning rate that diverges
            if not trials:
                raise
            raise optuna.TrialPruned from error
        if record.interrupted:
            raise KeyboardInterrupt
        scorer = create_entity_scorer(network, context)
        mrr = validator.compute_mrr(scorer, _MAX_VALIDATION_TRIPLE_COUNT)
        trials.append({"valid_mrr": mrr, "settings": values})
        best_mrr = max(row["valid_mrr"] for row in trials)
        log.info("trial %d  valid MRR %.4f  best %.4f", len(trials), mrr, best_mrr)
        return mrr

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=options.seed % 2**32, n_startup_trials=5)
    with suppress(TimeoutError, KeyboardInterrupt):
        optuna.create_study(direction="maximize", sampler=sampler).optimize(run_trial, trial_count)
    if not trials:
        raise KgfastError(
            "No trial finished in time. Allow more `minutes`, or fewer epochs in `settings`."
        )
    return trials


def _suggest_value(trial: optuna.Trial, name: str, centre: float, search: SearchRange) -> float:
    if search.kind == "offset":  # a probability
        low, high = max(0, centre - search.width), min(0.9, centre + search.width)
        return round(trial.suggest_float(name, low, high), 2)
    value = trial.suggest_float(name, centre / search.width, centre * search.width, log=True)
    return max(8, 8 * round(value / 8)) if isinstance(centre, int) else float(f"{value:.3g}")
