"""`mindspeed_adapter.pretrain_mamba`, by the name that launch scripts use."""

import runpy

if __name__ == "__main__":
    runpy.run_module("mindspeed_adapter.pretrain_mamba", run_name="__main__")
