"""`python -m mindspeed_adapter`, the form of the command that torchrun can launch."""

from mindspeed_adapter.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
