"""Loading torch_npu, and the environment that it needs."""

import functools
import importlib
import os
from datetime import timedelta
from typing import Any

import wrapt

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.platforms import VARIABLE

ON_THE_CPU = f"To run on the CPU, set {VARIABLE}=cpu and TORCH_DEVICE_BACKEND_AUTOLOAD=0."
# torch_npu lets an event wait this many seconds longer than HCCL waits.
MARGIN = 30


def load(why: str) -> None:
    """Import torch_npu and make sure that it sees a device."""
    if problems := environment_problems():
        raise AdapterError(" ".join(problems))
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:
        raise AdapterError(
            f"The platform is npu ({why}), but torch_npu does not load: {error}. Install it with "
            "the CPU build of the same torch version, and source CANN's set_env.sh. " + ON_THE_CPU
        ) from error
    if not torch_npu.npu.is_available():
        raise AdapterError(
            f"The platform is npu ({why}), but torch_npu sees no device. Check `npu-smi info` "
            "and ASCEND_RT_VISIBLE_DEVICES. " + ON_THE_CPU
        )
    # That module makes `is_cuda` true, so torch's `broadcast` asks for a capability and gets None.
    wrapt.register_post_import_hook(
        lambda _: os.environ.setdefault("TORCH_NPU_DEVICE_CAPABILITY", "8.0"),
        "torch_npu.contrib.transfer_to_npu",
    )


@functools.cache
def chip() -> str:
    """`A2`, `A3` or `A5`, from a name such as Ascend910B1, Ascend910_9391 or Ascend950PR_9599."""
    name = importlib.import_module("torch_npu").npu.get_device_name()
    return "A5" if "950" in name[:10] else "A3" if name.startswith("Ascend910_93") else "A2"


def tune_environment() -> None:
    """What torch_npu's manual recommends for training. It reads them at the first allocation."""
    os.environ.setdefault("TASK_QUEUE_ENABLE", "2")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")


def environment_problems() -> list[str]:
    """Settings that torch_npu would trip over later, each with its remedy."""
    environ, problems = os.environ, []
    if environ.get("ASCEND_RT_VISIBLE_DEVICES", "0").strip() == "":
        problems.append(
            "ASCEND_RT_VISIBLE_DEVICES is empty, which hides every NPU. Unset it, or list indices."
        )
    if "PYTORCH_NPU_ALLOC_CONF" in environ and "PYTORCH_ALLOC_CONF" in environ:
        problems.append(
            "torch_npu refuses PYTORCH_NPU_ALLOC_CONF together with PYTORCH_ALLOC_CONF. Unset one."
        )
    if environ.get("TASK_QUEUE_ENABLE", "1") not in ("0", "1", "2"):
        problems.append("TASK_QUEUE_ENABLE must be 0 (off), 1 (default) or 2 (faster).")
    event, execution = seconds("HCCL_EVENT_TIMEOUT"), seconds("HCCL_EXEC_TIMEOUT")
    # torch_npu derives the event time-out when that is unset.
    if 0 < event <= execution:
        problems.append(
            f"HCCL_EVENT_TIMEOUT ({event}) must exceed HCCL_EXEC_TIMEOUT ({execution}). Raise it."
        )
    return problems


def seconds(variable: str) -> int:
    """One of HCCL's time limits, or 0 if it is unset or means no limit."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def limit_waits(timeout: timedelta) -> None:
    """Derive HCCL's own limits, where unset, from the time-out of the first process group.

    HCCL reads them once. It ends a wait a little before torch does, so that it logs the cause.
    """
    limit = int(timeout.total_seconds())
    # HCCL refuses a connect limit outside this range.
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(min(max(limit, 120), 7200)))
    limit = min(limit, seconds("HCCL_EVENT_TIMEOUT") or limit, 2**31 - 1)
    os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(max(limit - MARGIN, 1)))


def group_options(group: str, settings: dict[str, Any]) -> Any:
    """HCCL's options for one process group, from Megatron's communicator file."""
    import torch_npu

    # torch_npu forces stream priority off.
    config = {key: value for key, value in settings.items() if key != "is_high_priority_stream"}
    if foreign := [key for key in config if not key.startswith("hccl_")]:
        raise AdapterError(
            f"--nccl-communicator-config-path sets {', '.join(foreign)} for group {group}, which "
            "HCCL does not have. Remove them, or use hccl_* keys such as hccl_buffer_size."
        )
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = config
    return options
