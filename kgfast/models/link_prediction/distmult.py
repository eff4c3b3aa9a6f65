"""DistMult (Yang, Yih, He, Gao and Deng 2015), with inverse relations and N3."""

from dataclasses import replace

from torch import Tensor

from kgfast.data.statistics import GraphStatistics
from kgfast.models.link_prediction import defaults
from kgfast.models.link_prediction.query_model import QueryModel, QuerySettings
from kgfast.models.score_functions import Decoder


class DistMult(QueryModel):
    """Scores a triple by sum(h * r * t)."""

    parameter_roles = {"entities": "entity", "relations": "relation"}  # noqa: RUF012

    def __init__(self, entities: int, relations: int, settings: QuerySettings) -> None:
        super().__init__(entities, relations, settings)
        self.entities, self.relations = self.vectors(entities), self.vectors(2 * relations)

    @classmethod
    def get_recipes(cls, statistics: GraphStatistics) -> dict[str, QuerySettings]:
        """Returns "default", and as "paper" the recipe of Lacroix, Usunier and Obozinski 2018."""
        default = QuerySettings(
            dim=256, lr=0.3, init=0.01, n3=defaults.choose_n3_weight(statistics)
        )
        default = default.apply_overrides(defaults.choose_common_settings(statistics))
        paper = QuerySettings(
            dim=2000, epochs=100, batch_size=100, optimizer="adagrad", init=1e-3, n3=0.05,
            relation_weight=0.0, samples=16.0,
        )  # fmt: skip
        relation_weight = defaults.choose_relation_weight(statistics)
        return {"default": replace(default, relation_weight=relation_weight), "paper": paper}

    @property
    def learns_directions(self) -> bool:
        return False

    def entity_query(self, entity: Tensor, relation: Tensor) -> Tensor:
        return self.rows(self.entities, entity) * self.rows(self.relations, relation)

    def entity_decoder(self) -> Decoder:
        return Decoder(self.entities)

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return self.rows(self.entities, head) * self.rows(self.entities, tail)

    def relation_decoder(self) -> Decoder:
        return Decoder(self.relations[: self.relation_count])

    def get_n3_tables(self) -> tuple[Tensor, Tensor, bool]:
        return self.entities, self.relations, False
