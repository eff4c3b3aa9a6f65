"""Converts other libraries' graph objects. They are recognized by their attributes, so the
libraries are never imported."""
