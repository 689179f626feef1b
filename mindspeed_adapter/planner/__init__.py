"""Planning a job: the real model takes a step on each pipeline stage, with no arithmetic."""
