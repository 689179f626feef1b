"""Importing this imports the adapter."""

from mindspeed_adapter.frameworks import repatch

__all__ = ["repatch"]
