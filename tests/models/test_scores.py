"""Built-in models' scores and losses, against their published formulas."""

import pytest
import torch
import torch.nn.functional as F

import kgfast
from kgfast.models import Batch, get_model_spec

HEADS, RELATIONS, TAILS = TRIPLES = torch.tensor([[0, 1, 4], [2, 0, 1], [3, 3, 2]])
BATCH = Batch(
    HEADS, RELATIONS, F.pad(TAILS[:, None], (0, 1), value=-100), TRIPLES, torch.tensor([0])
)


def create_model(name, **overrides):
    spec = get_model_spec(name)
    return spec.model_class(5, 3, spec.settings_class(dim=6, init=0.5, **overrides)).eval()


def to_complex(embeddings):
    return torch.complex(*embeddings.chunk(2, -1))


def compute_rotate_distances(model, heads, relations, tails):
    entities, rotations = to_complex(model.get_entity_embeddings()), torch.exp(1j * model.phases)
    return (entities[heads] * rotations[relations] - entities[tails]).norm(dim=-1)


def test_rotate_scores_minus_the_euclidean_distance_after_a_rotation():
    model = create_model("rotate")
    expected = -compute_rotate_distances(model, HEADS[:, None], RELATIONS[:, None], torch.arange(5))
    scores = model.entity_decoder().compute_scores(model.entity_query(HEADS, RELATIONS))
    torch.testing.assert_close(scores, expected)


def test_the_rotate_loss_is_a_softmax_of_squared_distances_plus_n3():
    model = create_model("rotate", n3=0.1, relation_weight=2, label_smoothing=0.2)
    heads, relations, tails = TRIPLES[:, :, None]
    tail_logits = -compute_rotate_distances(model, heads, relations, torch.arange(5)).square() / 2
    relation_logits = -compute_rotate_distances(model, heads, torch.arange(3), tails).square() / 2
    expected = F.cross_entropy(tail_logits, TAILS, label_smoothing=0.2)
    expected += 2 * F.cross_entropy(relation_logits, RELATIONS)
    expected += 0.1 * to_complex(model.entities)[TRIPLES[::2]].abs().pow(3).sum() / 3
    torch.testing.assert_close(model.compute_loss(BATCH, None), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_ssme_kernels_compute_the_documented_network(tied):
    model = create_model("ssme", tied=tied, hidden=4, hidden_dropout=0, fast_products=False)

    def compute_logits(module, x1, x2, gate, decoder):
        state = (x1 @ module.input.T + module.bias).relu()
        state = (x2 @ module.input.T + state @ module.recurrent.T + module.bias).relu()
        logits = state @ module.output.T
        if tied:
            gated = to_complex(x1) * to_complex(gate).conj()
            logits = (logits + torch.cat([gated.real, gated.imag], 1)) @ decoder.T
        return logits + module.decoder_bias

    heads, tails = model.entities[HEADS], model.entities[TAILS]
    gates = model.get_relation_embeddings()
    tail_logits = compute_logits(
        model.entity_module, heads, model.relations[RELATIONS], gates[RELATIONS], model.entities
    )
    relation_logits = compute_logits(model.relation_module, heads, tails, tails, gates[:3])
    query = model.entity_query(HEADS, RELATIONS)
    torch.testing.assert_close(model.entity_decoder().compute_scores(query), tail_logits)
    expected = F.cross_entropy(tail_logits, TAILS) + F.cross_entropy(relation_logits, RELATIONS)
    torch.testing.assert_close(model.accumulate_gradients(BATCH, None), expected)


@pytest.mark.parametrize("name", ["ssme", "complex", "rotate"])
def test_cyclic_relations_are_learned(name):
    triples = [(f"n{i}", f"plus{k}", f"n{(i + k) % 6}") for i in range(6) for k in (1, 2, 3)]
    data = {"train": triples, "valid": [("x", "other", "y")]}
    overrides = {"dim": 32, "epochs": 100, "validate_every": 100}
    model = kgfast.train(data, name, progress=False, **overrides).model
    queries = [(head, relation, "?") for head, relation, _ in triples]
    rows = kgfast.predict(model, queries=queries, top=1, include_known=True)
    assert [row["tail"] for row in rows] == [tail for _, _, tail in triples]


def test_distmult_ranks_match_a_worked_example():
    splits = {
        "train": [("a", "r", "b"), ("d", "q", "d"), ("c", "q", "e")],
        "valid": [("a", "r", "c")],
        "test": [("a", "r", "e")],
    }
    model = kgfast.train(splits, "distmult", dim=1, epochs=1).model
    model.network.entities.data[:, 0] = torch.tensor([1.0, 5, 4, 3, 2])
    model.network.relations.data[:] = 1
    filtered, raw = (kgfast.evaluate(model, raw=raw).test for raw in (False, True))
    assert [side["mean_rank"] for side in filtered["sides"].values()] == [5, 2]
    assert raw["sides"]["tail"]["mean_rank"] == 4 and filtered["mrr"] == pytest.approx(0.35)
