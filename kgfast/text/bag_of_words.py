"""Descriptions as bags of words, and the initial embeddings of those words."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from kgfast import ops
from kgfast.data.names import Names, to_string_array
from kgfast.data.readers.word_vectors import read_word_vectors
from kgfast.errors import KgfastError
from kgfast.runtime import use_threads
from kgfast.text.tokenization import TokenizedTexts, tokenize_texts

log = logging.getLogger("kgfast")

_STOP_WORDS = (
    "a an and are as at be been but by for from had has have he her his in into is it its of on or"
    " s she such than that the their them these they this those to was were which who whose with"
)
# Word 0. It is the only word of an empty text, which then also has an embedding to train.
_EMPTY_TEXT_TOKEN = ""
_SENTENCE_LENGTH, _SKIPGRAM_EPOCHS = 32, 5


def extract_content_words(texts: pa.Array) -> TokenizedTexts:
    """Returns the tokens of `texts`, sorted by text, without English stop words."""
    names, word_ids, text_ids = tokenize_texts(texts)
    is_content = ~np.asarray(pc.is_in(names.ids, to_string_array(_STOP_WORDS.split())))
    words = pa.concat_arrays([to_string_array([_EMPTY_TEXT_TOKEN]), names.ids.filter(is_content)])
    kept = np.flatnonzero(is_content[word_ids])
    kept = kept[np.argsort(text_ids[kept], kind="stable")]
    return TokenizedTexts(Names("word", words), is_content.cumsum()[word_ids[kept]], text_ids[kept])


def create_word_bags(
    tokens: TokenizedTexts, text_count: int, vocabulary: Names | None = None
) -> ops.Graph:
    """Returns a CSR graph from each of `text_count` texts to its words, weighted by their counts.

    With `vocabulary`, word ids refer to it, and other words are dropped.
    """
    counts = tokens.count_words(text_count, vocabulary)
    empty_texts = np.flatnonzero(np.diff(counts.indptr) == 0)
    placeholders = TokenizedTexts(tokens.names, np.zeros_like(empty_texts), empty_texts)
    counts += placeholders.count_words(text_count, vocabulary)
    offsets, word_ids, weights = map(torch.from_numpy, (counts.indptr, counts.indices, counts.data))
    return ops.Graph(offsets.long(), word_ids.int(), weights)


def initialize_word_embeddings(
    tokens: TokenizedTexts, dim: int, std: float, path: Path | None, seed: int
) -> Tensor:
    """Returns centred embeddings, [word_count, dim], with the standard deviation `std`.

    They are read from the word2vec or GloVe file at `path`, and words that it lacks are random.
    Without `path`, they are trained by skip-gram on `tokens`.
    """
    embeddings = torch.randn(len(tokens.names), dim, generator=torch.Generator().manual_seed(seed))
    if path is None:
        rows, pretrained = slice(None), _train_skipgram(tokens, embeddings / dim, seed)
    else:
        by_id = read_word_vectors(path, tokens.names.ids.to_pylist(), dim)
        if not by_id:
            raise KgfastError(f"{path} has none of the descriptions' words.")
        log.info("%s has %d of the descriptions' %d words.", path, len(by_id), len(embeddings) - 1)
        rows, pretrained = list(by_id), torch.from_numpy(np.stack(list(by_id.values())))  # type: ignore[assignment]
    pretrained = pretrained - pretrained.mean(0) * (len(pretrained) > 1)
    embeddings[rows] = pretrained / pretrained.square().mean().sqrt().clamp(min=1e-12)
    return embeddings.mul_(std)


def _train_skipgram(tokens: TokenizedTexts, inputs: Tensor, seed: int) -> Tensor:
    """Trains `inputs` in place on fixed-length sentences. One thread keeps it deterministic."""
    _, word_ids, text_ids = tokens
    columns = (np.arange(len(word_ids)) - np.searchsorted(text_ids, text_ids)) % _SENTENCE_LENGTH
    rows = np.cumsum(columns == 0) - 1
    sentences = np.full((rows[-1] + 1, _SENTENCE_LENGTH), -1, np.int32)
    sentences[rows, columns] = word_ids
    frequencies = torch.from_numpy(np.bincount(word_ids, minlength=len(inputs))).float()
    noise = ops.alias_table(frequencies**0.75)
    outputs, rng = torch.zeros_like(inputs), np.random.default_rng(seed)
    with use_threads(1):
        for epoch in range(_SKIPGRAM_EPOCHS):
            lr, last_lr = (0.05 * (1 - n / _SKIPGRAM_EPOCHS) for n in (epoch, epoch + 1))
            ops.skipgram(
                inputs, outputs, torch.from_numpy(rng.permutation(sentences)), noise, window=5,
                reuse=2, lr=lr, last_lr=last_lr, seed=seed, first=epoch * len(sentences),
            )  # fmt: skip
    return inputs
