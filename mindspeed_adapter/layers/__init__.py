"""Megatron modules made from the operators, and the provider that specs take them from."""

# Importing it loads `te`, and so other modules here, none of which may be half imported by then.
import megatron.core  # noqa: F401
