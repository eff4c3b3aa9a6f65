"""Text features of entities: TF-IDF, sentence embeddings and bags of words."""
