"""ms-swift imports this under context parallelism, for helpers that Megatron has itself."""
