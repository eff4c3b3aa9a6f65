"""Node embedding models: DeepWalk, node2vec, RDF2Vec and SSME."""
