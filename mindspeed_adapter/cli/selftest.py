"""`selftest`: the acceptance test for a host."""

import argparse
import os
import warnings
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mindspeed_adapter import platforms
from mindspeed_adapter.cli.table import markdown_table
from mindspeed_adapter.diagnostics import experts, mamba, mxfp8, operators, sparse, timings
from mindspeed_adapter.diagnostics.case import check
from mindspeed_adapter.diagnostics.collectives import check_collectives
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.platforms.cpu_matmul import compute_half_products_in_fp32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seq-length", type=int, help="tokens a sample (600; on the CPU, 300)")
    parser.add_argument(
        "--time", action="store_true", help="time the kernels that compete, and name the best flags"
    )


def run(args: argparse.Namespace) -> int:
    platform = platforms.current()
    length = args.seq_length
    if length is None:
        length = 300 if platform.name == "cpu" else 600
    if not 16 <= length <= 8192:
        raise AdapterError("--seq-length must be 16 to 8192: the plain formulas keep every score.")
    if args.time and platform.name != "npu":
        raise AdapterError("--time compares torch_npu's kernels. Run it on an NPU, or remove it.")
    platform.runtime.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if platform.name == "cpu":
        compute_half_products_in_fp32()
    modules = (operators, experts, mxfp8, mamba, sparse)
    cases = [case for each in modules for case in each.cases(length)]
    rows = [row for case in cases for row in check(case)]
    # Shown at once, since a collective that is broken may end the process.
    show(f"platform {platform.name} ({platform.why})\n\n{markdown_table(rows)}")

    reports: list[Any] = [rows]
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(platform.backend, timeout=timedelta(minutes=5))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            collectives = list(check_collectives())
        show(f"\n{dist.get_world_size()} rank(s)\n\n{markdown_table(collectives)}")
        reports = [None] * dist.get_world_size()
        dist.all_gather_object(reports, rows + collectives)
    if args.time:
        size = max(256, 1 << (6 * length).bit_length())
        show(f"\n{size} tokens and channels\n\n{markdown_table(list(timings.compare(size)))}")
    if "WORLD_SIZE" in os.environ:
        dist.destroy_process_group()
    failures = [
        f"rank {rank}: {row['check']} in {row['dtype']}: {row['result']} ({row['error']})"
        for rank, report in enumerate(reports)
        for row in report
        if row["result"] != "ok"
    ]
    show("\n" + ("\n".join(failures) or f"All {len(reports[0])} checks pass."))
    return int(bool(failures))


def show(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)
