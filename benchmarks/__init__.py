"""`make bench`. Each module has a `measure()` that returns the rows of one table."""
