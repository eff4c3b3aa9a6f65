"""Graph contexts from bare ids, and graphs with candidate sets."""

from dataclasses import replace

from kgfast import ReadOptions
from kgfast.data.candidates.construction import find_candidates
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.names import Names
from kgfast.models import GraphContext


def create_context(triples, entity_count, relation_count):
    names = Names.from_range("entity", entity_count), Names.from_range("relation", relation_count)
    return GraphContext(KnowledgeGraph(*names, triples))


def attach_seen_candidates(graph):
    return replace(graph, candidates=find_candidates("seen", graph, ReadOptions()))
