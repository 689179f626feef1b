"""Operators. Each calls its torch_npu kernel on an NPU, and a fallback elsewhere."""
