"""Inference engines, and the one client that speaks to them."""
