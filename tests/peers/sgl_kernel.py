"""In place of SGLang's compiled kernels, which it imports at start and does not need on a CPU.

The server, the scheduler, the models, the sampler and the loader are SGLang's own, unmodified.
"""

from types import SimpleNamespace

import torch

# Its record of routed experts pins host memory through CUDA, on any device.
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *arguments: 0)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built for this CPU")

    return absent
