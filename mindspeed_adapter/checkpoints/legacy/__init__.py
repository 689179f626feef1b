"""The layouts in which Megatron 0.12, MindSpeed-LLM and Transformer Engine store weights."""
