"""Answers queries with trained models, and saves and loads them."""
