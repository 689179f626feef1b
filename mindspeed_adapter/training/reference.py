"""A reference model. It lives on the host, and borrows the policy's tensors for its passes."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core.utils import unwrap_model
from megatron.training import get_args
from torch import Tensor

from mindspeed_adapter.checkpoints.folder import is_same, iteration_folder, read_tracker
from mindspeed_adapter.checkpoints.names import is_adapter, is_extra_state
from mindspeed_adapter.checkpoints.ranks import gather, raise_on_all_ranks
from mindspeed_adapter.checkpoints.saved_model import read_common_state
from mindspeed_adapter.errors import AdapterError, require_version
from mindspeed_adapter.hf.config import read_config
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.lora.fingerprint import fingerprint
from mindspeed_adapter.patching.swap import swapped

RECORD_VERSION = 1
SOURCES = ("load", "pretrained_checkpoint", "hf_model", "lora_load", "ckpt_step")


def tensors_of(chunks: list) -> list[tuple[str, Tensor]]:
    """Each stored tensor, once."""
    named = (item for chunk in unwrap_model(chunks) for item in chunk.state_dict().items())
    kept = (item for item in named if item[1] is not None and not is_extra_state(item[0]))
    return list({x.data_ptr(): (name, x) for name, x in kept}.values())


class Reference:
    def __init__(self) -> None:
        self.held: dict[int, Tensor] = {}  # By their places in `tensors_of`.
        self.is_active = False

    def load_beside(self, load: Callable, chunks: list, *more: Any, **options: Any) -> Any:
        """In place of Megatron's `load_checkpoint`. DPO's reference is what the run started from.

        Checkpoints record where that was, and its checksum.
        """
        args = get_args()
        saved = _saved_record(args)
        record = _named(args) if args.ref_model else saved
        # Frozen weights are the policy's own, unless the reference is another model.
        is_whole = not args.lora_target_modules or bool(record and record["is_other"])
        if record is None:
            record = _start(args)
            result = load(chunks, *more, **options)
            self.hold(chunks, is_whole)
            _sign(chunks, args, record, None)
        else:
            fresh = [(x, x.clone()) for name, x in tensors_of(chunks) if is_adapter(name)]
            if is_whole or record["has_adapters"]:
                _load_from(record, load, chunks, args)
                _sign(chunks, args, record, saved)
            self.hold(chunks, is_whole)
            for x, values in fresh:
                x.copy_(values)
            result = load(chunks, *more, **options)
        args.dpo_reference = record
        return result

    def hold(self, chunks: list, is_whole: bool = True) -> None:
        """Copy the model's weights as they are now, or else only its adapters."""
        named = tensors_of(chunks)
        places = (n for n, (name, _) in enumerate(named) if is_whole or is_adapter(name))
        self.held = {n: named[n][1].to("cpu", copy=True) for n in places}

    @contextmanager
    def in_place_of(self, chunks: list) -> Iterator[None]:
        modes = [chunk.training for chunk in chunks]
        for chunk in chunks:
            # The last step's update may not have arrived.
            if get_args().overlap_param_gather and hasattr(chunk, "start_param_sync"):
                chunk.start_param_sync(force_sync=True)
            chunk.eval()
        self.exchange(chunks)
        with swapped(self, is_active=True):
            yield
        self.exchange(chunks)
        for chunk, mode in zip(chunks, modes, strict=True):
            chunk.train(mode)

    @torch.no_grad()
    def exchange(self, chunks: list) -> None:
        named = tensors_of(chunks)
        for place, other in self.held.items():
            self.held[place] = named[place][1].to("cpu", copy=True)
            named[place][1].copy_(other)


def _sign(chunks: list, args: Namespace, record: dict[str, Any], saved: Any) -> None:
    """Add the loaded weights' checksum to `record`. It must be any that was `saved`."""
    factors = (x for name, x in tensors_of(chunks) if "lora_B" in name)
    has_adapters = any(gather(any(bool(x.any()) for x in factors)))
    found = fingerprint(chunks, args.unpadded_vocab_size, has_adapters)
    # fp16 rounds the same weights otherwise.
    if saved and saved["fp16"] == args.fp16 and saved["fingerprint"] != found:
        raise AdapterError(
            f"The run's reference model had other weights than those now in "
            f"{record['lora_load'] or _place(record)}. Restore it, or name it with --ref-model."
        )
    record.update(fingerprint=found, fp16=args.fp16, has_adapters=has_adapters)


def _place(record: dict[str, Any]) -> str:
    return record["load"] or record["pretrained_checkpoint"]


def _record(is_other: bool, **sources: Any) -> dict[str, Any]:
    paths = {n: os.path.abspath(x) for n, x in sources.items() if isinstance(x, str)}
    return (
        dict.fromkeys(SOURCES) | sources | paths | {"version": RECORD_VERSION, "is_other": is_other}
    )


def _start(args: Namespace) -> dict[str, Any]:
    sources = {name: getattr(args, name) for name in SOURCES}
    iteration = max(gather((args.load and read_tracker(Path(args.load))) or 0), key=abs)
    if not iteration:
        sources["load"] = None
    elif iteration > 0 and not args.lora_load:  # That folder may get later ones.
        sources["ckpt_step"] = args.ckpt_step or iteration
    return _record(False, **sources)


def _named(args: Namespace) -> dict[str, Any]:
    if Path(args.ref_model).is_dir() and not Path(args.ref_model, "config.json").exists():
        return _record(True, load=args.ref_model, ckpt_step=args.refer_model_iter)
    with raise_on_all_ranks():
        if args.refer_model_iter:
            raise AdapterError(
                f"--ref-model {args.ref_model} is read as a Hugging Face model, which has no "
                "iterations. Remove --refer-model-iter."
            )
        source, origin = Source(args.ref_model), getattr(args, "hf_origin", None)
        if origin and read_config(origin["config"])[1] != source.options:
            raise AdapterError(f"--ref-model {args.ref_model} has another config than the model.")
        source.download()
    return _record(True, hf_model=str(source.folder), pretrained_checkpoint=str(source.folder))


def _saved_record(args: Namespace) -> dict[str, Any] | None:
    """That of the run which this one continues."""
    record = None
    with raise_on_all_ranks():
        for root in map(Path, filter(None, (args.load, args.lora_load))):
            is_new = args.finetune and not (args.hf_model and is_same(root, args.save))
            if not is_new and (read_tracker(root) or 0) > 0 and args.rank == 0:
                folder = iteration_folder(root, args.ckpt_step or read_tracker(root) or 0)
                saved = read_common_state(folder).get("args")
                record = record or getattr(saved, "dpo_reference", None)
    require_version((record := gather(record)[0]) or {}, RECORD_VERSION)
    return record


def _load_from(record: dict[str, Any], load: Callable, chunks: list, args: Namespace) -> None:
    sources = {name: record[name] for name in SOURCES}
    if sources["hf_model"] and not os.path.exists(sources["hf_model"]) and args.hf_model:
        is_source = sources["pretrained_checkpoint"] == sources["hf_model"]
        sources |= dict.fromkeys(
            ["hf_model", *["pretrained_checkpoint"] * is_source], args.hf_model
        )
    with raise_on_all_ranks():
        if not os.path.exists(_place(sources)):
            raise AdapterError(
                f"The run's reference model, {_place(sources)}, is gone. Name it with --ref-model."
            )
    with swapped(args, **sources, save=None, lora_ckpt_filter=args.lora_ckpt_filter, finetune=True):
        load(chunks, None, None)
