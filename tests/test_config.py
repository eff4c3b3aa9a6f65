"""Settings: conversion, validation, and the search space."""

from dataclasses import asdict

import pytest

from kgfast import KgfastError
from kgfast.config import GradientSettings
from kgfast.models import get_model_spec
from kgfast.models.link_prediction.blend import BlendSettings


def test_overrides_are_converted_from_text():
    texts = {"dim": " 8", "lr": "1e-3", "optimizer": "Adam", "fast_products": "False"}
    expected = GradientSettings(dim=8, lr=0.001, optimizer="adam", fast_products=False)
    assert GradientSettings().apply_overrides(texts) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dim": 0}, "dim must be at least 1, not 0"),
        ({"label_smoothing": 1}, "label_smoothing must be below 1, not 1"),
        ({"dim": True}, "dim must be a whole number"),
        ({"lr": "inf"}, "lr must be a number"),
        ({"fast_products": 2}, "fast_products must be true or false"),
        ({"schedule": "cosine"}, "Choices: constant, linear"),
        ({"dims": 8}, "Did you mean 'dim'"),
        ({"dim": [8]}, "dim must be a number, a string or a boolean"),
    ],
)
def test_an_invalid_setting_is_named(values, message):
    with pytest.raises(KgfastError, match=message):
        GradientSettings.from_dict(values)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"text": 1}, "text"),
        ({"vectors": "pra"}, "vectors"),
        ({"of_paths": None}, "of_paths"),
        ({"x": 1}, " x "),
    ],
)
def test_saved_blend_settings_are_validated(overrides, message):
    values = asdict(BlendSettings())
    assert BlendSettings.from_dict(values) == BlendSettings()
    with pytest.raises(KgfastError, match=message):
        BlendSettings.from_dict(values | overrides)


def test_the_search_space_omits_zero_and_unused_settings():
    spec = get_model_spec("transe")
    softmax = spec.get_search_space(spec.settings_class(dropout=0.1))
    margin = spec.get_search_space(spec.settings_class(loss="margin", shared_negatives=8))
    assert list(softmax) == ["dim", "batch_size", "lr", "dropout"]
    assert list(margin) == ["dim", "batch_size", "lr", "row_lr", "margin"]
