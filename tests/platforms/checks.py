"""What code written for CUDA must see, on the CPU and on the NPU lane alike."""

import torch

from mindspeed_adapter.patches.platform.cuda_calls import FACTORIES

ARGUMENTS = {
    "tensor": ([1.0],),
    "as_tensor": ([1.0],),
    "full": ((2,), 1.0),
    "linspace": (0, 1, 2),
    "randint": (5, (2,)),
}


def check_tensors(device_type):
    host = torch.zeros(2)
    for device in ("cuda", "cuda:0", torch.device("cuda"), 0, torch.cuda.current_device()):
        for name in FACTORIES:
            arguments = ARGUMENTS.get(name, (2,))
            if name.endswith("_like"):
                arguments = (host, 1.0) if name == "full_like" else (host,)
            assert getattr(torch, name)(*arguments, device=device).device.type == device_type, name
        for moved in (host.to(device), host.to(device=device), host.cuda(device), host.cuda()):
            assert moved.device.type == device_type
    assert host.to("cuda", torch.half).dtype == host.to(torch.half).dtype == torch.half
    assert torch.zeros(2, device="meta").is_meta
    assert torch.zeros(2, dtype=torch.float64, device="cuda").device.type == "cpu"


def check_streams():
    torch.cuda.set_device("cuda:0")
    stream = torch.cuda.Stream()
    assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream)
    with torch.cuda.device(torch.cuda.current_device()), torch.cuda.stream(stream):
        event = stream.record_event()
    assert isinstance(event, torch.cuda.Event)
    torch.cuda.set_stream(torch.cuda.default_stream())
    torch.cuda.current_stream().wait_event(event)
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.synchronize(device=torch.device("cuda", 0))


def check_rng():
    from megatron.core.tensor_parallel.random import _get_cuda_rng_state, _set_cuda_rng_state

    torch.cuda.manual_seed(1)
    first = _get_cuda_rng_state()
    torch.cuda.manual_seed(2)
    second = torch.cuda.get_rng_state()
    assert not first.equal(second)
    _set_cuda_rng_state(first)
    assert torch.cuda.get_rng_state().equal(first)
    torch.cuda.set_rng_state(second)
    assert _get_cuda_rng_state().equal(second)


def check_memory():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total
    assert 0 <= torch.cuda.memory_allocated() <= total
    assert 0 <= torch.cuda.memory_reserved() <= total
    assert 0 <= torch.cuda.max_memory_allocated() <= torch.cuda.max_memory_reserved()
    assert torch.cuda.memory_stats()["reserved_bytes.all.current"] >= 0
