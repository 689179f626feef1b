"""LoRA: frozen weights, with a low-rank update on some linear layers."""
