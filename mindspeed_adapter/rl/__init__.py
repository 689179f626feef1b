"""RL post-training on Ray. It needs the `rl` extra, and only `train_rl` imports it."""
