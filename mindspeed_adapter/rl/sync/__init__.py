"""Keeping a Hugging Face checkpoint on another host equal to a trainer's weights.

It needs neither Megatron nor Ray, and leaves the carrying of bytes to its caller.
"""

from mindspeed_adapter.rl.sync.encoder import Encoder
from mindspeed_adapter.rl.sync.parts import UpdateError
from mindspeed_adapter.rl.sync.receiver import Receiver

__all__ = ["Encoder", "Receiver", "UpdateError"]
