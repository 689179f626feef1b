"""What a run shows and keeps: lines of JSON, TensorBoard, Weights & Biases, and its samples."""

import json
import os
import secrets
import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mindspeed_adapter.data.disk import atomic_file
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.rl.flags import plain, without_key
from mindspeed_adapter.rl.sample import Sample

SHOWN = 300  # Characters at each end of a long text.
SAMPLES_VERSION = 1


class Report:
    def __init__(self, args: Namespace, cleanup: ExitStack) -> None:
        self.args, self.writer, self.run = args, None, None
        try:
            if args.use_tensorboard:
                self.writer = cleanup.enter_context(_tensorboard(args))
            if args.use_wandb:
                with swapped(sys, argv=without_key(sys.argv)):  # It uploads the command line.
                    self.run = cleanup.enter_context(_wandb(args))
        except Exception as error:  # Each has errors of its own, for the network and the disk.
            name = "wandb" if self.writer or not args.use_tensorboard else "tensorboard"
            remedy = f"Run `pip install {name}`" if isinstance(error, ImportError) else "Mend that"
            raise AdapterError(f"--use-{name} fails: {error}. {remedy}, or remove it.") from error

    def figures(self, kind: str, done: int, figures: dict[str, float]) -> None:
        rounded = {k: x if isinstance(x, int) else float(f"{x:.6g}") for k, x in figures.items()}
        _print(kind, done, rounded)
        named = {f"{kind.replace(' ', '/')}/{name}": x for name, x in figures.items()}
        if self.writer:
            for name, value in named.items():
                self.writer.add_scalar(name, value, done)
            self.writer.flush()
        if self.run:
            self.run.log(named | {"rollouts": done})

    def sample(self, done: int, sample: Sample) -> None:
        texts = {name: str(getattr(sample, name)) for name in ("prompt", "response", "label")}
        for name, text in texts.items():
            if len(text) > 2 * SHOWN:
                texts[name] = f"{text[:SHOWN]} ... {text[-SHOWN:]}"
        _print("sample", done, texts | {"reward": float(sample.get_reward_value(self.args))})

    def keep(self, done: int, groups: list[list[Sample]], is_held_out: bool = False) -> None:
        """slime counts rollouts from 0, and names an evaluation after the rollout before it."""
        if template := self.args.save_debug_rollout_data:
            number = max(done - 1, 0)
            path = Path(template.format(rollout_id=f"eval_{number}" if is_held_out else number))
            samples = [sample.to_dict() for group in groups for sample in group]
            record = {"version": SAMPLES_VERSION, "rollout_id": number, "samples": samples}
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as file:
                torch.save(record, file)


def _print(kind: str, done: int, values: dict[str, Any]) -> None:
    print(f"{kind} {done}: {json.dumps(values, ensure_ascii=False)}", flush=True)


def _tensorboard(args: Namespace) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    name = args.tb_experiment_name or time.strftime("%Y%m%d_%H%M%S")
    usual = os.path.join("tensorboard_log", args.tb_project_name or "", name)
    return SummaryWriter(args.rollout_tensorboard_dir or os.environ.get("TENSORBOARD_DIR") or usual)


def _wandb(args: Namespace) -> Any:
    import wandb

    group = args.wandb_group
    if group and not args.disable_wandb_random_suffix:
        group += f"_{secrets.token_hex(3)}"
    server = {"base_url": args.wandb_host} if args.wandb_host else {}
    run = wandb.init(
        entity=args.wandb_team,
        project=args.rollout_wandb_project,
        group=group,
        name=group,
        dir=args.wandb_dir,
        mode=args.wandb_mode,
        config=vars(plain(args)),
        settings=wandb.Settings(quiet=True, **server),
    )
    run.define_metric("*", step_metric="rollouts")
    return run
