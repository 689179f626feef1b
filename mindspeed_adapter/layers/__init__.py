"""Megatron modules, made from the operators."""
