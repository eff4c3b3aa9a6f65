"""A one-dimensional DistMult with given weights, for tests with known answers."""

import torch

from kgfast import Model, load_graph
from kgfast.config import GradientSettings
from kgfast.data.dataset import Dataset
from kgfast.models import Decoder, EmbeddingModel
from kgfast.training.graph_preparation import attach_candidates


class FixedPredictor(EmbeddingModel):
    def __init__(self, values, relations):
        super().__init__(len(values), relations, GradientSettings(relation_weight=0))
        self.values = torch.nn.Parameter(torch.tensor(values, dtype=torch.float32)[:, None])

    def entity_query(self, entity, relation):
        return self.values[entity]

    def entity_decoder(self):
        return Decoder(self.values, None)


def create_fixed_model(values, candidates=None, **splits):
    """`values` follow the sorted entity names. Splits are written like "a r b, b r c"."""
    graph = load_graph({split: parse_triples(text) for split, text in splits.items()})
    graph = attach_candidates(Dataset(graph), candidates)
    return Model("fixed", FixedPredictor(values, len(graph.relations)), graph)


def parse_triples(text):
    return [triple.split() for triple in text.split(",")]
