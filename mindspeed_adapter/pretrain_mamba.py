"""Pretrain a Mamba2 or hybrid model: `torchrun ... -m mindspeed_adapter.pretrain_mamba FLAGS`."""

from mindspeed_adapter.training.launch import launch

if __name__ == "__main__":
    launch("mindspeed_adapter.training.gpt:pretrain_mamba")
