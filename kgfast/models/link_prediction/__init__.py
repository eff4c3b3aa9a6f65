"""Link predictors with embeddings, one per module, and the blend. `registry.py` lists them."""
