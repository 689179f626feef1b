"""Tune a model on instructions: `torchrun ... -m mindspeed_adapter.posttrain_gpt FLAGS`."""

from mindspeed_adapter.training.launch import launch

if __name__ == "__main__":
    launch("mindspeed_adapter.training.gpt:posttrain")
