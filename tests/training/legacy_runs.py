"""Runs whose splits or candidate sets differed in the first release.

format-1/ holds each one's checkpoint after epoch 1, written by commit 2f4e475.
"""

from dataclasses import replace

import kgfast

RING = [(f"n{i}", f"plus{step}", f"n{(i + step) % 20}") for i in range(20) for step in (1, 2, 3)]
SMALL = {"dim": 2, "epochs": 3, "progress": False}


def create_start_model():
    """A model that has learned all of RING, with the record that the first release kept."""
    model = kgfast.train(RING, "distmult", refit=True, **SMALL).model
    return replace(model, training={"seed": 0})


def train_with_repeated_triples(**options):
    return kgfast.train({"train": RING[5:], "valid": RING[:10]}, "distmult", **SMALL, **options)


def warm_start_with_learned_validation_triples(**options):
    data = {"train": RING[10:], "valid": [*RING[:10], ("n0", "plus1", "n9")]}
    return kgfast.train(data, start=create_start_model(), **SMALL, **options)


def update_with_many_triples(**options):
    triples = [(f"n{i}", "plus1", f"n{(i + j) % 20}") for i in range(20) for j in range(4, 10)]
    return kgfast.update(create_start_model(), triples, **SMALL, **options)


def update_with_an_untyped_entity(**options):
    triples = [(f"n{i}", relation, f"m{i % 3}") for i in range(20) for relation in "pq"]
    types = {name: name[0] for triple in triples for name in triple[::2]}
    model = kgfast.train(
        {"train": triples, "valid": [("n0", "p", "m1")]}, model="distmult", types=types, **SMALL
    ).model
    start = replace(model, training={"seed": 0})
    return kgfast.update(start, [("new", "p", "m1")], **SMALL, **options)


RUNS = [
    train_with_repeated_triples,
    warm_start_with_learned_validation_triples,
    update_with_many_triples,
    update_with_an_untyped_entity,
]
