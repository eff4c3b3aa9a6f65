"""Which entities fit a position: in bulk prediction, and when a name is resolved."""

from dataclasses import replace

import pytest

import kgfast
from kgfast import KgfastError
from kgfast.data.attributes.labels import read_labels
from kgfast.data.dataset import Dataset
from kgfast.data.rdf import RDF_TYPE
from kgfast.training.graph_preparation import attach_candidates
from tests.fixed_model import FixedPredictor

PRODUCTS = [f"p{index}" for index in range(12)]
BRANDED, UNBRANDED = PRODUCTS[:8], PRODUCTS[8:]
BRANDS = [(product, "brand", f"b{index % 2}") for index, product in enumerate(BRANDED)]
LINES = [(product, "line", f"l{index % 3}") for index, product in enumerate(PRODUCTS)]
OTHERS = ["b0", "b1", "l0", "l1", "l2"]


def build_model(train, types=None, names=None, candidates=None, **held_out):
    graph = kgfast.load_graph({"train": train, **held_out}, names=names)
    graph = attach_candidates(Dataset(graph), candidates)
    if types is not None:
        graph = replace(
            graph, types=read_labels(types, graph.entities, kgfast.ReadOptions(), "type")
        )
    network = FixedPredictor(range(len(graph.entities)), len(graph.relations))
    return kgfast.Model("fixed", network, graph)


def get_queried_heads(model, **options):
    rows = kgfast.predict(model, relation="brand", side="tail", top=1, **options)
    return sorted({row["head"] for row in rows}, key=lambda name: (len(name), name))


def link_all(entities, relation, tail):
    return [(entity, relation, tail) for entity in entities]


CATALOGUES = {
    "shared relations": {"train": BRANDS + LINES},
    "a relation that all entities have": {
        "train": BRANDS + LINES + link_all(PRODUCTS + OTHERS, "source", "import")
    },
    "a relation that only the unbranded have": {
        "train": BRANDS + LINES + link_all(UNBRANDED, "status", "new")
    },
    "rdf:type alone": {"train": BRANDS + link_all(PRODUCTS, RDF_TYPE, "Product")},
    "a type that all entities have": {
        "train": BRANDS
        + LINES
        + link_all(PRODUCTS, RDF_TYPE, "Product")
        + link_all(PRODUCTS + OTHERS, RDF_TYPE, "Thing")
    },
    "held-out types": {
        "train": BRANDS + link_all(BRANDED, RDF_TYPE, "Product") + link_all(UNBRANDED, "in", "x"),
        "test": link_all(UNBRANDED, RDF_TYPE, "Product"),
    },
    "types overrule relations": {
        "train": [*BRANDS, *LINES, ("b0", "line", "l0"), ("advert", "line", "l0")],
        "types": dict.fromkeys(PRODUCTS, "Product") | {"b0": "Brand", "advert": "Advert"},
    },
    "some entities have no type": {
        "train": BRANDS + LINES,
        "types": dict.fromkeys(PRODUCTS[:10], "Product"),
    },
    "a subtype in which none has a brand": {
        "train": BRANDS + LINES,
        "types": {p: ["Product", "Shoe" if p in BRANDED else "Toy"] for p in PRODUCTS},
    },
    "seen candidates": {"train": BRANDS + LINES, "candidates": "seen"},
}


@pytest.mark.parametrize("catalogue", CATALOGUES.values(), ids=CATALOGUES)
def test_bulk_prediction_covers_every_entity_that_fits(catalogue):
    model = build_model(**catalogue)
    assert get_queried_heads(model, include_known=True) == PRODUCTS
    assert get_queried_heads(model, missing=True) == UNBRANDED


def test_bulk_prediction_of_heads():
    model = build_model([(tail, relation, head) for head, relation, tail in BRANDS + LINES])
    rows = kgfast.predict(model, relation="brand", side="head", top=1, missing=True)
    assert {row["tail"] for row in rows} == set(UNBRANDED)


def test_listed_candidates_limit_bulk_prediction():
    candidates = [("brand", "head", name) for name in ("p0", "p9")]
    assert get_queried_heads(build_model(BRANDS + LINES, candidates=candidates)) == ["p0", "p9"]


def test_a_held_out_value_is_not_missing():
    model = build_model(BRANDS + LINES, test=link_all(UNBRANDED, "brand", "b0"))
    assert get_queried_heads(model, missing=True) == []
    with pytest.raises(KgfastError, match="`missing` needs"):
        kgfast.predict(model, head="p0", relation="brand", missing=True)


# D2 is a disease with no treatment yet, and S1 and S2 are side effects.
MEDICINE = [
    ("C1", "treats", "D1"),
    ("C1", "causes", "S1"),
    ("C2", "causes", "S2"),
    ("D1", "affects", "lung"),
    ("D2", "affects", "lung"),
]
TYPES = {"C1": "drug", "C2": "drug", "D1": "disease", "D2": "disease", "S1": "sign", "S2": "sign"}


@pytest.mark.parametrize("types", [None, TYPES], ids=["untyped", "typed"])
@pytest.mark.parametrize("disease_name", ["asthma", "Asthma"])
@pytest.mark.parametrize("disease", ["D1", "D2"])
def test_a_name_resolves_to_the_entity_that_fits(disease, disease_name, types):
    model = build_model(MEDICINE, types, [(disease, disease_name), ("S1", "Asthma")])
    assert kgfast.predict(model, relation="treats", tail="Asthma")[0]["tail"] == disease
    queries = [("C2", relation, "Asthma") for relation in ("treats", "causes", "treats")]
    queries += [("Asthma", "affects", "lung"), ("C2", "causes", "asthma")]
    rows = kgfast.predict(model, queries=queries)
    assert [row["tail"] for row in rows] == [disease, "S1", disease, "lung", "S1"]
    assert rows[3]["head"] == disease


def test_explain_resolves_a_name_by_its_position():
    names = [("D2", "asthma"), ("S1", "Asthma")]
    model = kgfast.train({"train": MEDICINE}, names=names, dim=4, epochs=1, progress=False).model
    assert kgfast.explain(model, "C2", "treats", "Asthma")["tail"] == "D2"


def test_a_display_name_of_only_the_wrong_type_is_refused():
    model = build_model(MEDICINE, TYPES, [("S2", "Headache")])
    with pytest.raises(KgfastError, match="'S2', which is not of a type that fits as tail of"):
        kgfast.predict(model, relation="treats", tail="Headache")
    assert kgfast.predict(model, relation="treats", tail="S2")[0]["tail"] == "S2"


def test_several_matches_that_fit_are_listed():
    model = build_model(MEDICINE, TYPES, [("D1", "flu"), ("D2", "FLU")])
    assert kgfast.predict(model, relation="treats", tail="FLU")[0]["tail"] == "D2"
    with pytest.raises(KgfastError, match="one of their ids: 'D1', 'D2'"):
        kgfast.predict(model, relation="treats", tail="Flu")


def test_an_id_is_never_replaced_by_another_entity():
    model = build_model([("C1", "treats", "asthma"), ("C2", "causes", "Asthma")])
    with pytest.raises(KgfastError, match=r"'Asthma' does not fit as tail .* matches 'asthma'"):
        kgfast.predict(model, relation="treats", tail="Asthma")
    assert kgfast.predict(model, relation="treats", tail="<Asthma>")[0]["tail"] == "Asthma"
    assert kgfast.predict(model, relation="causes", tail="Asthma")[0]["tail"] == "Asthma"


def test_a_model_without_candidates_keeps_its_types_file(write, tmp_path):
    """Only the types tell that the unbranded products can have a brand."""
    triples = BRANDS + link_all(UNBRANDED, "status", "new")
    write("data/train.tsv", "".join(" ".join(triple) + "\n" for triple in triples))
    write("data/types.tsv", "".join(f"{product} Product\n" for product in PRODUCTS))
    options = {"epochs": 1, "progress": False}
    kgfast.train(tmp_path / "data", dim=4, out=tmp_path / "model", **options)
    model = kgfast.load(tmp_path / "model")
    assert model.graph.candidates is None
    assert get_queried_heads(model, missing=True) == UNBRANDED
    new_triples, new_types = [("p12", "status", "new")], {"p12": "Product"}
    model = kgfast.update(model, new_triples, types=new_types, **options).model
    assert model.graph.candidates is None
    assert get_queried_heads(model, missing=True) == [*UNBRANDED, "p12"]


def test_another_graphs_types_file_does_not_stop_training(write, caplog):
    write("types.tsv", "x Thing\ny Thing\n")
    model = kgfast.train(
        write("links.tsv", "a r b\nb r c\n"), dim=4, epochs=1, progress=False
    ).model
    assert model.graph.types is None and "will have no types" in caplog.text
