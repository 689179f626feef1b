"""Launch scripts: read as text, made small, and trained on the CPU."""
