"""The gates that `.ci/run` adds to the tests."""
