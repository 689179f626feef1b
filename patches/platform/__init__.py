"""Megatron on the NPU and the CPU."""
