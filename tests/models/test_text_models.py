import gzip
from itertools import product

import numpy as np
import pytest

import kgfast
from kgfast import KgfastError
from kgfast.data.readers.word_vectors import read_word_vectors

COLOURS, SHAPES = ("red", "green", "blue"), ("round", "square", "flat")
ITEMS = {f"thing{i}": pair for i, pair in enumerate(list(product(COLOURS, SHAPES)) * 6)}
TRIPLES = [
    (t, r, value)
    for t, pair in ITEMS.items()
    for r, value in zip(("colour", "shape"), pair, strict=True)
]
TEXTS = {thing: "A {} and {} thing".format(*pair) for thing, pair in list(ITEMS.items())[1:]}
TEXTS |= {word: f"is{word}" for word in COLOURS + SHAPES}


def train_text_model(recipe, **options):
    options = {
        "dim": 16,
        "epochs": 150,
        "lr": 0.1,
        "validate_every": 150,
        "descriptions": TEXTS,
    } | options
    # Any validation split keeps kgfast from holding out some of the few triples.
    data = {"train": TRIPLES, "valid": [("thing0", "colour", "green")]}
    return kgfast.train(data, "text-transe", recipe=recipe, **options)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("default", {}),
        ("paper", {"alpha": 0.3}),
        ("paper", {"alpha": 0.3, "weighting": "table", "norm": 2}),
        ("paper", {"alpha": 0.3, "weighting": "mean", "norm": 2}),
    ],
)
def test_links_for_a_new_entity_from_its_text(device, tmp_path, recipe, options):
    run = train_text_model(recipe, device=device, out=tmp_path, **options)
    queries = [(thing, relation, "?") for thing, relation, _ in TRIPLES]
    rows = kgfast.predict(tmp_path, queries=queries, top=1, include_known=True)
    hit_count = sum(row["tail"] == triple[2] for row, triple in zip(rows, TRIPLES, strict=True))
    assert hit_count > 0.9 * len(TRIPLES)
    for relation, answer in (("colour", "blue"), ("shape", "flat")):
        rows = kgfast.predict(
            tmp_path, head_text="Flat, blue, and a new thing", relation=relation, top=99
        )
        assert next(row["tail"] for row in rows if row["tail"] in COLOURS + SHAPES) == answer
    (best,) = kgfast.predict(run.model, head="thing5", relation="colour", top=1, include_known=True)
    (scored,) = kgfast.predict(run.model, head="thing5", relation="colour", tail=best["tail"])
    assert best["score"] == pytest.approx(scored["score"], abs=1e-3)
    with pytest.raises(KgfastError, match="No word of this text"):
        kgfast.predict(run.model, tail_text="the unknown", relation="colour")


def test_the_words_that_matter_to_a_relation():
    model = train_text_model("paper", alpha=0.1, weighting="table", frozen_share=0, margin=8).model
    for relation, relevant, other in (("colour", COLOURS, SHAPES), ("shape", SHAPES, COLOURS)):
        weights = {row["word"]: row["importance"] for row in kgfast.words(model, relation, top=99)}
        assert min(weights[word] for word in relevant) > max(weights[word] for word in other)
    assert not train_text_model("paper", frozen_share=1, epochs=2).model.network.importance.any()


def test_word_vector_files(write):
    glove, numbers = (
        b"Red 1 2\nother 0 0\nred 9 9\nflat 3 4.5\n",
        np.array([[1, 2], [3, 4.5]], "<f4"),
    )
    binary = b"2 2\nRed " + numbers[0].tobytes() + b"\nflat " + numbers[1].tobytes()
    word2vec = b"\xef\xbb\xbf4 2\r\n" + glove.replace(b"\n", b" \r\n") + b"\r\n"
    for name, content in (
        ("g.txt", glove),
        ("w.vec", word2vec),
        ("w.bin.gz", gzip.compress(binary)),
    ):
        embeddings = read_word_vectors(write(name, content), ["blue", "flat", "red"], 2)
        assert {i: vector.tolist() for i, vector in embeddings.items()} == {1: [3, 4.5], 2: [1, 2]}
    with pytest.raises(KgfastError, match="line 2"):
        read_word_vectors(write("bad.txt", b"a 1 2\nred 1 x\n"), ["red"], 2)
    with pytest.raises(KgfastError, match="Pass `dim=2`"):
        train_text_model("paper", word_vectors=write("g.txt", glove))
    model = train_text_model(
        "paper", word_vectors=write("g.txt", glove), dim=2, lr=1e-9, epochs=1
    ).model
    red, flat = (model.network.words[model.words.resolve(word)] for word in ("red", "flat"))
    assert ((flat - red)[1] / (flat - red)[0]).item() == pytest.approx(2.5 / 2)


def test_text_is_needed_by_one_model_and_refused_by_the_rest():
    with pytest.raises(KgfastError, match="needs descriptions"):
        kgfast.train(TRIPLES, "text-transe")
    with pytest.raises(KgfastError, match="reads no text"):
        kgfast.train(TRIPLES, "transe", descriptions=TEXTS)


def test_what_a_model_cannot_do_is_refused():
    for changes in ({"margin": 5}, {"recipe": "paper", "label_smoothing": 0.1}):
        with pytest.raises(KgfastError, match="has no use for"):
            kgfast.train(TRIPLES, "transe", **changes)
    with pytest.raises(KgfastError, match="cannot show symmetry"):
        kgfast.relations(kgfast.train(TRIPLES, "distmult", epochs=1).model)
