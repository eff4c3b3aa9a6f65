import numpy as np

from kgfast.data.names import Names, to_string_array
from kgfast.text.tokenization import tokenize_texts


def test_spaced_and_unspaced_scripts():
    texts = ["Ｇraph-based, CAFÉ", "", "知识图、谱 v2", "हिन्दी भाषा"]  # noqa: RUF001
    tokens = tokenize_texts(to_string_array(texts))
    words = np.array(tokens.names.ids.to_pylist())[tokens.ids]
    assert [set(words[tokens.text_ids == i]) for i in range(4)] == [
        {"graph", "based", "café"},
        set(),
        {"知", "识", "图", "谱", "知识", "识图", "v2"},
        {"हिन्दी", "भाषा"},
    ]


def test_decomposed_characters_are_composed():
    tokens = tokenize_texts(to_string_array(["cafe\u0301", "plain", "caf\u00e9"]))
    assert tokens.names.ids.to_pylist() == ["caf\u00e9", "plain"]


def test_word_counts_drop_words_outside_the_vocabulary():
    vocabulary = tokenize_texts(to_string_array(["a b"])).names
    counts = tokenize_texts(to_string_array(["b c b", "", "a"])).count_words(3, vocabulary)
    assert counts.toarray().tolist() == [[0, 2], [0, 0], [1, 0]]


def test_a_vocabulary_with_decomposed_characters_still_matches():
    vocabulary = Names("word", to_string_array(["bar", "cafe\u0301"]))
    counts = tokenize_texts(to_string_array(["caf\u00e9"])).count_words(1, vocabulary)
    assert counts.toarray().tolist() == [[0, 1]]
