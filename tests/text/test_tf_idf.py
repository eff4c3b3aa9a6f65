import numpy as np
import pytest
import torch

from kgfast.data.names import Names, to_string_array
from kgfast.text.tf_idf import Vocabulary, compute_tf_idf


def test_idf_ignores_empty_texts():
    features, vocabulary = compute_tf_idf(to_string_array(["Cat dog cat", "", "dog"]))
    assert vocabulary.words.ids.to_pylist() == ["cat", "dog"]
    cat_idf = 1 + np.log(3 / 2)
    assert vocabulary.idf.tolist() == pytest.approx([cat_idf, 1])
    first_row = np.array([(1 + np.log(2)) * cat_idf, 1])
    assert np.allclose(features.to_dense(), [first_row / np.linalg.norm(first_row), [0, 0], [0, 1]])


def test_a_saved_vocabulary_keeps_its_columns_and_weights():
    vocabulary = Vocabulary(Names("word", to_string_array(["café", "dog"])), torch.tensor([3.0, 4]))
    texts = to_string_array(["dog barks, cafe\u0301", "unknown"])
    features = compute_tf_idf(texts, vocabulary)[0]
    torch.testing.assert_close(features.to_dense(), torch.tensor([[0.6, 0.8], [0, 0]]))


def test_texts_without_words_have_no_columns():
    assert compute_tf_idf(to_string_array(["", "?"]))[0].shape == (2, 0)
