"""Splits texts into words, in any script."""

import unicodedata
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast.data.names import Names, to_string_array
from kgfast.data.readers.tables.table import find_matching
from kgfast.data.rows import Ids

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Scripts that put no spaces between words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]"


class TokenizedTexts(NamedTuple):
    """The tokens of several texts.

    Attributes:
        names: the vocabulary.
        ids: [tokens], each token's index in `names`.
        text_ids: [tokens], the text that each token is in.
    """

    names: Names
    ids: Ids
    text_ids: Ids

    def count_words(self, text_count: int, vocabulary: Names | None = None) -> "csr_array":
        """Returns [text_count, words] counts. Words outside a given `vocabulary` are dropped."""
        from scipy.sparse import csr_array

        vocabulary = self.names if vocabulary is None else vocabulary
        # A saved vocabulary may hold decomposed characters, if an older pyarrow tokenized it.
        ids = Names("word", _normalize(vocabulary.ids)).get_indices(self.names.ids)[self.ids]
        indices = self.text_ids[ids >= 0], ids[ids >= 0]
        ones = np.ones(len(indices[0]), np.float32)
        return csr_array((ones, indices), (text_count, len(vocabulary)))


def _normalize(texts: pa.Array) -> pa.Array:
    """To NFKC. `pc.utf8_normalize` does not recompose characters, up to at least pyarrow 25."""
    is_unicode = pc.invert(pc.string_is_ascii(texts))
    composed = [unicodedata.normalize("NFKC", x) for x in texts.filter(is_unicode).to_pylist()]
    return pc.replace_with_mask(texts, is_unicode, to_string_array(composed))


def tokenize_texts(texts: pa.Array) -> TokenizedTexts:
    """A token is a run of letters and digits, in lower case.

    In scripts without spaces, the tokens are the characters and their bigrams.
    """
    normalized = pc.utf8_lower(_normalize(texts))
    # A full stop replaces any punctuation, so that no bigram spans it.
    normalized = pc.replace_substring_regex(normalized, r"[^\pL\pM\pN ]+", " . ")
    lists = pc.ascii_split_whitespace(pc.replace_substring_regex(normalized, _UNSPACED, r" \0 "))
    tokens = lists.flatten().dictionary_encode()
    text_ids = np.asarray(pc.list_parent_indices(lists))
    is_character, is_word = find_matching(tokens, _UNSPACED), find_matching(tokens, r"[^.]")
    starts = np.flatnonzero(is_character[:-1] & is_character[1:] & (np.diff(text_ids) == 0))
    halves = (tokens.take(indices).dictionary_decode() for indices in (starts, starts + 1))
    bigrams = pc.binary_join_element_wise(*halves, pa.scalar("", pa.large_string()))
    words = pa.concat_arrays([tokens.filter(is_word).dictionary_decode(), bigrams])
    names, (ids,) = Names.from_columns("word", [words.dictionary_encode()])
    return TokenizedTexts(names, ids, np.append(text_ids[is_word], text_ids[starts]))
