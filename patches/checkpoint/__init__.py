"""Saving, loading, and where a model comes from."""
