"""Operators. Each calls its torch_npu kernel on an NPU, and a portable implementation elsewhere."""
