"""Layouts over several ranks."""
