"""`words`: the description words that a text model weights most for a relation."""

from typing import Any

import numpy as np
import torch

from kgfast.data.records import create_records
from kgfast.errors import KgfastError, check_count
from kgfast.inference.artifacts.link_predictor import ModelSource, load_model

# A word that few of a relation's entities have can get any weight at no cost.
_MIN_ENTITY_COUNT = 3


@torch.no_grad()
def words(model: ModelSource, relation: str, *, top: int = 10) -> list[dict[str, Any]]:
    """Ranks the words in the descriptions of the entities that have a relation.

    Args:
        model: A text model's directory, or a `Model`.
        relation: An id or display name.
        top: The number of words.

    Returns:
        Rows of `word` and `importance`, highest first. Importance is I(r, w) over its geometric
        mean among those words. Rare words are left out.
    """
    check_count("top", top)
    model = load_model(model, None)
    vocabulary, triples = model.get_vocabulary(), model.graph.train
    relation_id = model.graph.relations.resolve(relation)
    entities = torch.from_numpy(np.unique(triples[triples[:, 1] == relation_id, ::2]))
    if (importance := model.network.compute_word_importance(relation_id, entities)) is None:
        raise KgfastError("All words weigh the same in this model: its weighting is mean.")
    word_ids, entity_counts, log_weights = importance
    if len(word_ids) == 0:
        raise KgfastError(f"This model has learned no weights of words for {relation!r}.")
    is_frequent = entity_counts >= min(_MIN_ENTITY_COUNT, int(entity_counts.max()))
    word_ids, log_weights = word_ids[is_frequent], log_weights[is_frequent]
    best = (log_weights - log_weights.mean()).topk(min(top, len(word_ids)))
    columns = vocabulary.get_list_columns("word", word_ids[best.indices].cpu().numpy())
    return create_records(columns | {"importance": best.values.double().exp().tolist()})
