"""Loading torch_npu, and the environment that it needs."""

import importlib
import os
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.platforms import VARIABLE

ON_THE_CPU = f"To run on the CPU, set {VARIABLE}=cpu and TORCH_DEVICE_BACKEND_AUTOLOAD=0."
# HCCL's own default of two minutes is too short for pipeline stages that first meet late.
CONNECT_TIMEOUT_SECONDS = 600


def load(why: str) -> None:
    """Import torch_npu and make sure that it sees a device."""
    if problems := environment_problems():
        raise AdapterError(" ".join(problems))
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(CONNECT_TIMEOUT_SECONDS))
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
    event, execution = environ.get("HCCL_EVENT_TIMEOUT", ""), environ.get("HCCL_EXEC_TIMEOUT", "")
    # Zero means no limit, and torch_npu derives the event time-out when that is unset.
    if event.isdigit() and execution.isdigit() and 0 < int(event) <= int(execution):
        problems.append(
            f"HCCL_EVENT_TIMEOUT ({event}) must exceed HCCL_EXEC_TIMEOUT ({execution}). Raise it."
        )
    return problems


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
