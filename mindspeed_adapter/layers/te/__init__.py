"""Megatron's Transformer Engine classes, with their names and weights, on the adapter's operators.

Frameworks tell layers apart by these classes, subclass them, and map weights by their names.
"""
