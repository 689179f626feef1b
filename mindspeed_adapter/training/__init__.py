"""What a launcher hands to Megatron's training loop."""
