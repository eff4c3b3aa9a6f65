"""Users' own models: subclasses of `QueryModel` and of `GradientModel`."""

import pytest
import torch

import kgfast
from kgfast import KgfastError
from kgfast.models import Decoder, DenseScoreFunction, GradientModel, QueryModel, get_model_spec

TRIPLES = [(f"item{i}", f"r{r}", f"value{r}-{(i + r) % 3}") for i in range(20) for r in range(4)]
DATA = {
    "train": [x for i, x in enumerate(TRIPLES) if i % 5 > 1 or i > 40],
    "valid": TRIPLES[:40:5],
    "test": TRIPLES[1:40:5],
}


class Gated(QueryModel):
    """The example in docs/models.md, which declares no parameter roles."""

    def __init__(self, entities, relations, settings):
        super().__init__(entities, relations, settings)
        self.entities, self.gates = self.vectors(entities), self.vectors(2 * relations)
        self.mix = torch.nn.Linear(settings.dim, settings.dim)

    def entity_query(self, entity, relation):
        return self.mix(self.entities[entity] * self.gates[relation].sigmoid())

    def entity_decoder(self):
        return Decoder(self.entities)


class SharedTable(QueryModel):
    def __init__(self, entities, relations, settings):
        super().__init__(entities, relations, settings)
        self.table = torch.nn.Embedding(entities + 2 * relations, settings.dim)
        self.register_buffer("scales", torch.rand(settings.dim), persistent=False)
        self.alias = self.table

    def entity_query(self, entity, relation):
        return self.scales * self.table(entity) + self.alias(self.entity_count + relation)

    def entity_decoder(self):
        return Decoder(self.table.weight[: self.entity_count])


class OneHop(GradientModel):
    """Dense scores with no entity parameters: a weight for each query and edge relation."""

    def __init__(self, entities, relations, settings):
        super().__init__(entities, relations, settings)
        self.weights = torch.nn.Parameter(torch.zeros(2 * relations, 2 * relations))

    def forward(self, entity, relation, context):
        (sources, targets), edge_types = context.get_adjacency(entity.device)
        is_used = (sources == entity[:, None]) & (edge_types != relation[:, None])
        messages = self.weights[relation][:, edge_types] * is_used
        return messages.new_zeros(len(entity), context.entity_count).index_add(1, targets, messages)

    def compute_loss(self, batch, context):
        return batch.compute_cross_entropy(self(batch.entity, batch.relation, context))

    def create_score_function(self, context):
        def compute_scores(entity, relation):
            return self(entity, torch.full_like(entity, relation), context)

        return DenseScoreFunction(compute_scores, context.entity_count, self.weights.device)


def create_model(model_class, entity_count, relation_count, dim):
    settings = model_class.settings_class(dim=dim, relation_weight=0)
    return model_class(entity_count, relation_count, settings)


def test_a_dense_model_trains_by_gradient_steps(device, tmp_path):
    parents = [(f"child{i}", "parent", f"adult{i}") for i in range(30)]
    children = [(tail, "child", head) for head, _, tail in parents]
    data = {"train": parents + children[:20], "valid": children[20:25], "test": children[25:]}
    assert get_model_spec(OneHop).trainer == "gradient"
    run = kgfast.train(data, OneHop, epochs=3, lr=1.0, device=device, out=tmp_path, progress=False)
    losses = [epoch["loss"] for epoch in run.model.training["history"]]
    assert len(losses) == 3 and losses[2] < losses[0]
    assert run.test["mrr"] == 1  # it is about 0.03 with the initial weights
    loaded = kgfast.load(tmp_path, own_class=OneHop)
    (best,) = kgfast.predict(loaded, head="adult29", relation="child", top=1, include_known=True)
    assert best["tail"] == "child29"
    with pytest.raises(KgfastError, match="no sampled softmax"):
        kgfast.train(data, OneHop, shared_negatives=4)


@pytest.mark.parametrize("base_name", ["distmult", "ssme", "transe"])
def test_an_overridden_loss_replaces_the_fused_one(base_name):
    class Shifted(get_model_spec(base_name).model_class):
        def compute_loss(self, batch, context):
            return super().compute_loss(batch, context) + 1000

    run = kgfast.train(DATA, Shifted, recipe="paper", dim=8, epochs=2, progress=False)
    first, second = (epoch["loss"] for epoch in run.model.training["history"])
    assert 1000 < second < first


@pytest.mark.parametrize("sizes", [(20, 3, 16), (16, 3, 16), (20, 8, 16), (16, 8, 16), (8, 8, 4)])
def test_default_roles_are_right_where_sizes_coincide(sizes):
    model = create_model(Gated, *sizes)
    assert model.get_parameter_names("entity") == ["entities"]
    assert model.get_parameter_names("relation") == ["gates"]


def test_ambiguous_roles_must_be_declared():
    class Unnamed(Gated):
        def __init__(self, entities, relations, settings):
            QueryModel.__init__(self, entities, relations, settings)
            self.first, self.second = self.vectors(entities), self.vectors(2 * relations)

    with pytest.raises(KgfastError, match="first, second could be entities or relations"):
        create_model(Unnamed, 6, 3, 4).get_parameter_names("entity")
    Unnamed.parameter_roles = {"first": "entity"}
    assert create_model(Unnamed, 6, 3, 4).get_parameter_names("relation") == ["second"]


def test_default_roles_serve_the_sampled_softmax_and_a_warm_start():
    options = {"progress": False, "refit": False}
    start = kgfast.train(DATA, Gated, dim=8, epochs=40, shared_negatives=8, **options)
    assert start.test["sides"]["tail"]["mrr"] > 0.35  # about 0.13 at random
    data = DATA | {"train": [("a-new", "a-new", "item0"), *DATA["train"]]}  # shifts every id
    old, new = start.model, kgfast.train(data, start=start.model, freeze=True, **options).model
    assert torch.equal(new.network.entities[1:], old.network.entities)
    assert torch.equal(new.network.gates.view(2, 5, 8)[:, 1:], old.network.gates.view(2, 4, 8))
    assert torch.equal(new.network.mix.weight, old.network.mix.weight)


def test_an_own_model_loads_only_with_its_class(tmp_path):
    run = kgfast.train(TRIPLES, SharedTable, dim=8, epochs=3, out=tmp_path)
    assert run.model.training["history"][-1]["loss"] < run.model.training["history"][0]["loss"]
    assert kgfast.evaluate(kgfast.load(tmp_path, own_class=SharedTable)).test == run.test
    with pytest.raises(KgfastError, match="own_class=SharedTable"):
        kgfast.load(tmp_path)


def test_a_model_may_replace_its_parameter_data():
    class Replacing(SharedTable):
        def before_step(self):
            self.table.weight.data = self.table.weight.data.clone()

    plain, replacing = (kgfast.train(DATA, x, dim=8, epochs=2) for x in (SharedTable, Replacing))
    assert torch.equal(plain.model.network.table.weight, replacing.model.network.table.weight)
