"""`mindspeed_adapter.posttrain_gpt`, by the name that launch scripts use."""

import runpy

if __name__ == "__main__":
    runpy.run_module("mindspeed_adapter.posttrain_gpt", run_name="__main__")
