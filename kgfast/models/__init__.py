"""Models, their base classes, and the registry that lists them by task and name."""

from kgfast.models.base import EmbeddingModel, GradientModel, Predictor
from kgfast.models.batch import Batch, NegativeSamples
from kgfast.models.context import GraphContext
from kgfast.models.link_prediction.blend import Blend
from kgfast.models.link_prediction.complex import ComplEx
from kgfast.models.link_prediction.conve import ConvE
from kgfast.models.link_prediction.distmult import DistMult
from kgfast.models.link_prediction.query_model import QueryModel
from kgfast.models.link_prediction.ssme import SSME, SSMESettings
from kgfast.models.link_prediction.text_transe import TextTransE
from kgfast.models.link_prediction.transe import TransE
from kgfast.models.paths.pra import PRA
from kgfast.models.registry import ModelSpec, get_model_spec, get_model_specs
from kgfast.models.score_functions import Decoder, DenseScoreFunction, FactorizedScoreFunction

__all__ = [
    "PRA",
    "SSME",
    "Batch",
    "Blend",
    "ComplEx",
    "ConvE",
    "Decoder",
    "DenseScoreFunction",
    "DistMult",
    "EmbeddingModel",
    "FactorizedScoreFunction",
    "GradientModel",
    "GraphContext",
    "ModelSpec",
    "NegativeSamples",
    "Predictor",
    "QueryModel",
    "SSMESettings",
    "TextTransE",
    "TransE",
    "get_model_spec",
    "get_model_specs",
]
