"""Parsing, validation and the log."""
