"""Data, tuning and RL."""
