import csv
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kgfast
from kgfast import KgfastError
from kgfast.data.names import to_string_array
from kgfast.models import get_model_specs
from kgfast.models.network_context import NetworkContext
from kgfast.models.node_classification import rgcn
from kgfast.models.node_classification.gcn_layers import (
    GCNSettings,
    count_edge_types,
    get_incoming_edges,
)
from kgfast.nn import RGCNConv

TEAMS = {f"p{i}": f"team{i % 3}" for i in range(60)}
KNOWN = dict(list(TEAMS.items())[:45])
# People write papers, and a paper's topic goes with its author's team.
TRIPLES = [(person, "wrote", f"paper of {person}") for person in TEAMS]
TRIPLES += [
    (f"paper of {p}", "about", f"topic {team} {i % 2}") for i, (p, team) in enumerate(TEAMS.items())
]
RING = [(f"p{i}", "knows", f"p{(i * 7 + 1) % 61 % 60}") for i in range(60)]
TEXTS = {
    person: f"works on {['图谱', 'parsing', 'robots'][i % 3]}" for i, person in enumerate(TEAMS)
}


def get_predicted_classes(table):
    return dict(zip(table["entity"].to_pylist(), table["class"].to_pylist(), strict=True))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("drgcn", {}),
        ("rgcn", {"recipe": "paper"}),
        ("rgcn", {"recipe": "mutag", "layers": 3}),
        ("auto", {}),
        ("rgat", {"heads": 2, "tune": False}),
        ("wl", {}),
        ("rwr", {}),
        ("rdf2vec", {"dim": 16}),
    ],
)
def test_learns_saves_and_marks_nodes_without_evidence(device, tmp_path, model, options):
    triples = [*TRIPLES, ("far", "wrote", "away")]
    run = kgfast.classify(
        triples, model, labels=KNOWN, runs=2, out=tmp_path, device=device, **options
    )
    assert run.test["accuracy"] == 1 and run.test["entities"] == 9 and len(run.test["runs"]) == 2
    assert run.test["classes"]["team1"] == {"precision": 1, "recall": 1, "f1": 1, "entities": 3}
    table = kgfast.classes(tmp_path)
    assert table == run.model.table()
    predicted = get_predicted_classes(table)
    assert "p0" not in predicted and all(
        predicted[p] == team for p, team in TEAMS.items() if p not in KNOWN
    )
    (far,) = kgfast.classes(tmp_path, "far").to_pylist()
    assert (far["evidence"], far["class"], far["p(team0)"]) == (False, None, None)
    (near,) = kgfast.classes(tmp_path, ["p50"]).to_pylist()
    assert sum(near[f"p(team{i})"] for i in range(3)) == pytest.approx(1)


@pytest.mark.parametrize("bases", [0, 2])
def test_the_pruned_model_equals_full_layers_with_untrained_rows_at_zero(monkeypatch, bases):
    monkeypatch.setattr(rgcn, "_CHUNK_SIZE", 50)
    context = NetworkContext(kgfast.load_network(TRIPLES + RING), torch.device("cpu"))
    network, count = rgcn.RGCN(GCNSettings(bases=bases, epochs=3)), len(context.network.nodes)
    network.fit(context, torch.arange(4), torch.eye(4), seed=0, progress=False)
    edges, x, relations = (
        get_incoming_edges(context, torch.arange(count)),
        None,
        count_edge_types(context),
    )
    for layer in network.layers:
        aggregation, out = layer.nodes, len(layer.bias)
        full_layer = RGCNConv(
            count if x is None else 16, out, relations, bases or None, root_weight=False
        )
        full_layer.requires_grad_(False).weight.zero_()
        if x is not None:
            full_layer.weight.copy_(aggregation.weight)
        elif bases:
            full_layer.weight[:, aggregation.keys] = aggregation.weight.transpose(0, 1)
        else:
            full_layer.weight[aggregation.keys % relations, aggregation.keys // relations] = (
                aggregation.weight
            )
        if bases:
            full_layer.comp.copy_(aggregation.coefficients)
        used = edges.select(aggregation.used[edges.relations])
        scores = full_layer(x, torch.stack([used.sources, used.rows]), used.relations) + layer.bias
        x = scores.relu()
    torch.testing.assert_close(
        network.predict_probabilities(context, torch.arange(count))[0], scores.softmax(1)
    )


def test_text_features_classify_where_edges_are_uninformative(device, monkeypatch, tmp_path):
    def measure_accuracy(**options):
        return kgfast.classify(RING, labels=KNOWN, l2=0.01, device=device, **options).test[
            "accuracy"
        ]

    vectors = {person: np.eye(3)[i % 3] for i, person in enumerate(TEAMS)}
    np.savez(tmp_path / "v.npz", names=list(vectors), vectors=list(vectors.values()))
    encoder = SimpleNamespace(encode=lambda texts, **_: np.eye(len(texts), dtype=np.float32))
    module = SimpleNamespace(SentenceTransformer=lambda *_, **__: encoder)
    monkeypatch.setitem(sys.modules, "sentence_transformers", module)
    assert measure_accuracy() < 0.8
    assert (
        measure_accuracy(descriptions=TEXTS)
        == measure_accuracy(descriptions=TEXTS, text_model="any")
        == 1
    )
    assert (
        measure_accuracy(text_vectors=vectors)
        == measure_accuracy(text_vectors=tmp_path / "v.npz")
        == 1
    )


def test_a_saved_classifier_predicts_on_a_newer_graph(tmp_path):
    stated = [(person, "in", team) for person, team in KNOWN.items()]
    run = kgfast.classify(TRIPLES + stated, label_relation="in", descriptions=TEXTS, out=tmp_path)
    same = kgfast.classes(tmp_path, graph=TRIPLES + stated, descriptions=TEXTS)
    assert np.allclose(
        same["probability"], run.model.table()["probability"], atol=1e-5, equal_nan=True
    )
    newer = [
        *TRIPLES[5:],
        ("ann", "wrote", "new"),
        ("new", "about", "topic team2 0"),
        ("ann", "is", "x"),
    ]
    texts = TEXTS | {"ann": "robots, and a new word"}
    assert (
        get_predicted_classes(kgfast.classes(tmp_path, graph=newer, descriptions=texts))["ann"]
        == "team2"
    )
    with pytest.raises(KgfastError, match="trained with descriptions"):
        kgfast.classes(tmp_path, graph=newer)


def test_a_label_relation_is_removed_with_its_inverse_and_leaks_are_reported(caplog):
    triples = RING + [(p, "http://e/in", team) for p, team in TEAMS.items()]
    triples += [(team, "employs", p) for p, team in TEAMS.items()]
    triples += [(p, "room", f"room of {team}") for p, team in TEAMS.items()]
    triples += [(p, "born", str(i % 7)) for i, p in enumerate(TEAMS)] + [
        (p, "is", "x") for p in TEAMS
    ]
    run = kgfast.classify(triples, label_relation="in")
    assert run.model.training["removed"] == ["employs", "http://e/in"]
    assert run.model.training["giveaways"] == ["room"] and run.test["accuracy"] == 1
    assert "'room' leaks the label of 60 of 60" in caplog.text
    run = kgfast.classify(triples, label_relation="in", drop="room")
    assert not run.model.training["giveaways"] and run.test["accuracy"] < 0.8


def test_homophily_is_not_reported_as_a_leak():
    members = {team: [p for p in TEAMS if TEAMS[p] == team] for team in TEAMS.values()}
    papers = [
        (people[(first + offset) % len(people)], "wrote", f"paper {team} {first}")
        for team, people in members.items()
        for first in range(len(people))
        for offset in range(4)
    ]
    assert not kgfast.classify(papers, labels=TEAMS, epochs=1).model.training["giveaways"]


def test_published_label_files_and_their_directory(write, caplog):
    lines = "".join(
        f"<x:{h}> <x:{r}> <x:{t}> .\n" for h, r, t in np.char.replace(TRIPLES, " ", "_")
    )
    graph = write("graph.nt", lines.encode())
    rows = [f"x:{person}\t{i}.0\t{team}\r\n" for i, (person, team) in enumerate(TEAMS.items())]
    train = write("train.tsv", "".join(["person\tid\tlabel_team\r\n", *rows[:46]]).encode())
    test = write("test.tsv", "".join(["person\tid\tlabel_team\r\n", *rows[45:]]).encode())
    expected = kgfast.classify(graph.parent, "rwr").test
    assert expected["entities"] == 15 and "1 test entities also have training labels" in caplog.text
    for column in ("Label_Team", 3):
        assert (
            kgfast.classify(graph, "rwr", labels=train, test=test, label_column=column).test
            == expected
        )
    for column, message in (("id", "No two entities share"), ("team", "no column with the title")):
        with pytest.raises(KgfastError, match=message):
            kgfast.classify(graph, labels=train, label_column=column)


def test_only_entities_of_the_labelled_types_are_listed(write):
    graph = write("triples.csv", "\n".join(map(",".join, TRIPLES)).encode())
    write(
        "types.csv",
        "\n".join(
            f"{h},{r}\n{t},{r}\n" if r == "about" else f"{h},person" for h, r, t in TRIPLES
        ).encode(),
    )
    assert (
        set(get_predicted_classes(kgfast.classify(graph, "rwr", labels=KNOWN).model.table()))
        == TEAMS.keys() - KNOWN.keys()
    )


def test_csv_output_escapes_formulas(tmp_path):
    labels = {person: f"={team}" for person, team in KNOWN.items()}
    model = kgfast.classify([*TRIPLES, ("@sum(1)", "wrote", "paper of p1")], labels=labels).model
    kgfast.classes(model, "@sum(1)", out=tmp_path / "t.csv")
    with (tmp_path / "t.csv").open() as file:
        assert list(csv.reader(file))[1][:2] == ["'@sum(1)", "'=team1"]


@pytest.mark.parametrize("name", ["weights", "verdicts", "classes"])
def test_a_corrupt_classifier_is_rejected(tmp_path, name):
    kgfast.classify(TRIPLES, labels=KNOWN, recipe="paper", epochs=1, out=tmp_path)
    (path,) = tmp_path.glob(f"{name}*")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(KgfastError, match="damaged"):
        kgfast.load_classifier(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give labels"),
        ({"labels": {"p0": "a", "p1": "a"}}, "two classes"),
        ({"labels": KNOWN, "model": "rgcn", "descriptions": TEXTS}, "reads no text"),
        ({"labels": KNOWN, "drop": ["wrote", "about"]}, "No triple is left"),
        ({"labels": KNOWN, "text_vectors": {"p0": [np.nan]}}, "finite"),
    ],
)
def test_invalid_arguments_raise_an_error(options, message):
    with pytest.raises(KgfastError, match=message):
        kgfast.classify(TRIPLES, **options)


def test_rwr_prefers_the_majority_class_on_a_random_graph():
    edges = np.random.default_rng(0).integers(400, size=(2, 4000))
    labels = {str(node): "rare" if node % 10 == 0 else "usual" for node in range(300)}
    assert kgfast.classify(edges, "rwr", labels=labels).test["accuracy"] > 0.85


@pytest.mark.parametrize(
    "spec", get_model_specs("node_classification").values(), ids=lambda x: x.name
)
def test_a_state_dict_restores_the_predictions(spec):
    context = NetworkContext(kgfast.load_network(TRIPLES), torch.device("cpu"))
    classifier = spec.model_class(spec.settings_class())
    node_ids = torch.arange(len(context.network.nodes))
    labelled_ids = torch.tensor(context.network.nodes.get_indices(to_string_array(list(KNOWN))))
    classes = torch.arange(len(KNOWN)) % 3
    classifier.fit(context, labelled_ids, torch.eye(3)[classes], seed=0, progress=False)
    expected = classifier.predict_probabilities(context, node_ids)
    assert torch.equal(expected[0][labelled_ids].argmax(1), classes)
    restored = spec.model_class.from_state_dict(classifier.state_dict(), classifier.settings)
    torch.testing.assert_close(restored.predict_probabilities(context, node_ids), expected)
