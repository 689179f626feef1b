"""Pretrain a GPT-style model: `torchrun ... -m mindspeed_adapter.pretrain_gpt FLAGS`."""

from mindspeed_adapter.training.launch import launch

if __name__ == "__main__":
    launch("mindspeed_adapter.training.gpt:main")
