"""Link prediction by a path GNN, which has no entity embeddings."""
