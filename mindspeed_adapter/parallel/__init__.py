"""Algorithms that span ranks. They use torch.distributed, and nothing of Megatron."""
