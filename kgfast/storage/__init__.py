"""Saving and loading: atomic writes, the manifest, and the files of every kind of artifact."""
