"""Values for `--spec MODULE layer_spec`."""
