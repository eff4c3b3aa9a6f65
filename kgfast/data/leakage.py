"""Labels that come from a relation, and other relations that leak them."""

import numpy as np

from kgfast.data.attributes.labels import Labels
from kgfast.data.names import Names, to_string_array
from kgfast.data.rdf import RDF_TYPE
from kgfast.data.rows import Ids, compute_pair_keys, compute_row_keys, isin_keys, unique_rows

# The fraction of a relation's triples that must be another's, reversed, for it to be an inverse.
_MIN_INVERSE_FRACTION = 0.8
# A relation leaks labels if it decides this fraction of the labelled entities, this accurately.
_MIN_COVERAGE, _MIN_ACCURACY = 0.2, 0.98
_MAX_NEIGHBOURS_PER_ENTITY, _MAX_NEIGHBOURS_PER_CLASS = 2, 3
_MIN_FUNCTION_COVERAGE = 0.8


def extract_labels(relation: int, triples: Ids, entities: Names, kind: str = "label") -> Labels:
    """Labels each head of `relation` in the [n, 3] `triples` with its tail."""
    heads, _, tails = triples[triples[:, 1] == relation].T
    classes, labels = np.unique(tails, return_inverse=True)
    names = Names(kind, entities.ids.take(classes))
    return Labels(names, unique_rows(np.column_stack([heads, labels])))


def extract_rdf_types(triples: Ids, entities: Names, relations: Names) -> Labels | None:
    """Returns the types that `triples` state, or None if rdf:type is not a relation."""
    (relation,) = relations.get_indices(to_string_array([RDF_TYPE])).tolist()
    return None if relation < 0 else extract_labels(relation, triples, entities, "type")


def find_inverse_relations(relation: int, triples: Ids) -> list[int]:
    """Returns the other relations whose triples are mostly those of `relation`, reversed."""
    pair_keys = compute_pair_keys(triples[triples[:, 1] == relation, ::2])
    is_reversed = isin_keys(compute_pair_keys(triples[:, ::-2]), pair_keys)
    fractions = np.bincount(triples[:, 1], is_reversed) / np.bincount(triples[:, 1]).clip(min=1)
    return [
        other
        for other in np.flatnonzero(fractions >= _MIN_INVERSE_FRACTION).tolist()
        if other != relation
    ]


def find_leaking_relations(triples: Ids, labels: Labels) -> dict[int, int]:
    """Returns, for each relation that restates the label, how many labelled entities it decides.

    A neighbour decides an entity if the other labelled entities that share it have this entity's
    label. One that no other shares, or that nearly all share, is no evidence. A restatement is an
    attribute: it has few values per class, or gives nearly every entity one or two values. Other
    shared neighbours, such as co-authors' publications, are the homophily that a classifier learns.
    """
    entities, first = np.unique(labels.pairs[:, 0], return_index=True)
    entity_labels = np.full(max(triples.max(initial=0), entities.max()) + 1, -1)
    entity_labels[entities] = labels.pairs[first, 1]
    min_entity_count, decided_counts = _MIN_COVERAGE * len(entities), {}
    for rows in (triples, triples[:, ::-1]):
        rows = rows[entity_labels[rows[:, 0]] >= 0]
        sharing_counts = _count_equal_rows(rows[:, 1:])
        agreeing_counts = _count_equal_rows(
            np.column_stack([rows[:, 1:], entity_labels[rows[:, 0]]])
        )
        is_evidence = (sharing_counts > 0) & (sharing_counts < _MIN_ACCURACY * len(entities) - 1)
        rows, decides = rows[is_evidence], (agreeing_counts >= 0.9 * sharing_counts)[is_evidence]
        for relation in np.flatnonzero(np.bincount(rows[:, 1]) >= min_entity_count).tolist():
            is_relation = rows[:, 1] == relation
            entity_count, neighbour_count = (len(np.unique(rows[is_relation, i])) for i in (0, 2))
            is_total_function = (
                is_relation.sum() <= _MAX_NEIGHBOURS_PER_ENTITY * entity_count
                and entity_count >= _MIN_FUNCTION_COVERAGE * len(entities)
            )
            has_class_values = neighbour_count <= _MAX_NEIGHBOURS_PER_CLASS * len(labels.names)
            decided = np.unique(rows[is_relation & decides, 0])
            majority = np.bincount(entity_labels[decided], minlength=1).max() / max(1, len(decided))
            if (
                (is_total_function or has_class_values)
                and entity_count >= min_entity_count
                and decides[is_relation].mean() >= _MIN_ACCURACY
                and majority ** len(decided) < 0.05  # the probability of agreeing by chance
            ):
                decided_counts[relation] = len(decided)
    return decided_counts


def _count_equal_rows(rows: Ids) -> Ids:
    """Returns the number of other rows that equal each row."""
    _, inverse, counts = np.unique(compute_row_keys(rows), return_inverse=True, return_counts=True)
    return counts[inverse] - 1
