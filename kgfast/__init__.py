"""Fast, dependable learning from knowledge graphs. Importing this registers `torch.ops.kgfast`."""

from kgfast import models, nn, ops
from kgfast.api.classes import classes
from kgfast.api.classify import classify
from kgfast.api.embed import embed
from kgfast.api.evaluate import evaluate
from kgfast.api.explain import explain
from kgfast.api.export import export
from kgfast.api.info import info
from kgfast.api.inspect import inspect
from kgfast.api.nearest import nearest
from kgfast.api.predict import predict
from kgfast.api.relations import relations
from kgfast.api.report import report
from kgfast.api.retrieve import retrieve
from kgfast.api.rwr import rwr
from kgfast.api.split import split
from kgfast.api.train import train
from kgfast.api.tune import tune
from kgfast.api.update import update
from kgfast.api.words import words
from kgfast.data.graph import KnowledgeGraph
from kgfast.data.loading import load_graph, load_network
from kgfast.data.readers.options import ReadOptions
from kgfast.errors import KgfastError
from kgfast.inference.artifacts.classifier import Classifier, load_classifier
from kgfast.inference.artifacts.link_predictor import Model, load
from kgfast.inference.artifacts.retriever import Retriever, load_retriever
from kgfast.inference.artifacts.vectors import Vectors, load_vectors
from kgfast.inference.model_evaluation import Evaluation
from kgfast.inference.session import InferenceSession
from kgfast.training.output import Result
from kgfast.training.pipeline import TrainResult

__all__ = [
    "Classifier",
    "Evaluation",
    "InferenceSession",
    "KgfastError",
    "KnowledgeGraph",
    "Model",
    "ReadOptions",
    "Result",
    "Retriever",
    "TrainResult",
    "Vectors",
    "classes",
    "classify",
    "embed",
    "evaluate",
    "explain",
    "export",
    "info",
    "inspect",
    "load",
    "load_classifier",
    "load_graph",
    "load_network",
    "load_retriever",
    "load_vectors",
    "models",
    "nearest",
    "nn",
    "ops",
    "predict",
    "relations",
    "report",
    "retrieve",
    "rwr",
    "split",
    "train",
    "tune",
    "update",
    "words",
]
