"""`mindspeed_adapter.train_rl`, by the name that launch scripts use."""

import runpy

if __name__ == "__main__":
    runpy.run_module("mindspeed_adapter.train_rl", run_name="__main__")
