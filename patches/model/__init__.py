"""Layers and their options."""
