"""Reading and writing Megatron's checkpoints safely."""
