"""Small networks of the demo graph, with their batch samplers."""

from functools import cache

import torch

import kgfast
from kgfast.data.statistics import compute_statistics
from kgfast.models import GraphContext, get_model_spec
from kgfast.text.bag_of_words import create_word_bags, extract_content_words
from kgfast.training.gradient.samplers import create_batch_sampler


@cache
def load_demo_context():
    return GraphContext(kgfast.load_graph("demo"))


def create_network(model, recipe="default", device="cpu", **overrides):
    """Returns the network, its shuffled sampler and the context. Unknown settings are skipped."""
    spec, context, text_inputs = get_model_spec(model), load_demo_context(), ()
    config = spec.model_class.get_recipes(compute_statistics(context.graph))[recipe]
    overrides = {"dim": 8, "hidden": 8, **overrides}
    config = config.apply_overrides({k: v for k, v in overrides.items() if hasattr(config, k)})
    if "descriptions" in spec.capabilities:
        words = extract_content_words(context.graph.entities.ids)
        embeddings = torch.randn(len(words.names), config.dim)
        text_inputs = create_word_bags(words, context.entity_count), embeddings
    network = spec.model_class(context.entity_count, context.relation_count, config, *text_inputs)
    sampler = create_batch_sampler(context.graph, config, 0, torch.device(device))
    sampler.shuffle()
    return network.to(device), sampler, context
