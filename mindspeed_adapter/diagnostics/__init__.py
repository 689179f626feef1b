"""What `patches`, `doctor` and `selftest` look at."""
