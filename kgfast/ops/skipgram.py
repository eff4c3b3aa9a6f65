"""Skip-gram with negative sampling, as a step that trains its two tables in place."""

import torch
from torch import Tensor

from kgfast.ops.core import checks
from kgfast.ops.core.registry import define_op, get_backend, join_seed, split_seed

MAX_WINDOW = MAX_NEGATIVES = 1024


def skipgram(
    inputs: Tensor,
    outputs: Tensor,
    sentences: Tensor,
    noise: Tensor,
    *,
    window: int = 10,
    negatives: int = 5,
    reuse: int = 1,
    lr: float = 0.025,
    last_lr: float | None = None,
    seed: int | Tensor | None = None,
    first: int = 0,
) -> None:
    """Runs one pass of word2vec's SGD over `sentences`, updating both tables in place.

    Args:
        inputs: [words, width], contiguous float32: the word embeddings.
        outputs: [words, width], likewise: the context embeddings.
        sentences: [sentences, length] of word ids; -1 pads a short one.
        noise: [words], the `alias_table` of the negative sampling distribution.
        window: each word's context extends 1 to this many words each way, at random.
        negatives: the number of negative samples per (word, context) pair.
        reuse: how many of those negatives one sampled word may represent. 1 is word2vec's rule.
        lr: the learning rate at the first sentence.
        last_lr: the learning rate after the last, reached linearly. By default it is `lr`.
        seed: an integer or a one-element tensor. By default torch's generator draws it.
        first: the index of the first sentence, which with `seed` determines its random numbers.
    """
    last_lr = lr if last_lr is None else last_lr
    seed, seed_tensor = split_seed(seed)
    options = (window, negatives, reuse, lr, last_lr, seed, first, seed_tensor)
    torch.ops.kgfast.skipgram(inputs, outputs, sentences, noise, *options)


def _skipgram(
    inputs: Tensor,
    outputs: Tensor,
    sentences: Tensor,
    noise: Tensor,
    window: int,
    negatives: int,
    reuse: int,
    lr: float,
    last_lr: float,
    seed: int,
    first: int,
    seed_tensor: Tensor | None = None,
) -> None:
    checks.check_writable("inputs", inputs, inputs, None, None)
    checks.check_writable("outputs", outputs, inputs)
    sentences = checks.to_node_ids("sentences", sentences, inputs, len(inputs), None, None)
    noise = checks.to_int64("noise", noise, inputs, len(inputs))
    for name, value, maximum in (
        ("window", window, MAX_WINDOW),
        ("negatives", negatives, MAX_NEGATIVES),
        ("reuse", reuse, MAX_NEGATIVES),
        ("the number of words", len(inputs), checks.MAX_NODE_COUNT),
    ):
        checks.require(1 <= value <= maximum, f"{name} must be from 1 to {maximum}, not {value}")
    checks.require(0 <= lr < 1e30 and 0 <= last_lr < 1e30, "lr must be finite and not negative")
    checks.require(int(noise[0]) >= 0, "noise must have a weight above 0")
    if sentences.numel() == 0 or inputs.numel() == 0:
        return
    backend = get_backend(inputs)
    options = (window, negatives, reuse, noise, lr, last_lr, join_seed(seed, seed_tensor), first)
    torch.autograd.graph.increment_version([inputs, outputs])
    backend.kernels.skipgram(sentences, options, inputs, outputs)
    backend.check_faults()


define_op(
    "skipgram(Tensor(a!) inputs, Tensor(b!) outputs, Tensor sentences, Tensor noise, int window,"
    " int negatives, int reuse, float lr, float last_lr, SymInt seed, SymInt first,"
    " Tensor? seed_tensor=None) -> ()",
    _skipgram,
    lambda *_: None,
)
