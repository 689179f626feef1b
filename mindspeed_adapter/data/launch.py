"""A launch's data paths: which are raw, whether they exist, and preparing them."""

import math
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from mindspeed_adapter.data.indexed import damage
from mindspeed_adapter.data.instructions import prefixes
from mindspeed_adapter.data.preparation import Preparation
from mindspeed_adapter.data.record import check_prepared, prepared_flags
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import flag_of, logger, nearest_path

PATHS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")


def _paths(args: Namespace) -> list[str]:
    return [path for dest in PATHS for path in weighted(getattr(args, dest))[0]]


def weighted(words: list[str] | None) -> tuple[list[str], list[float] | None]:
    """A flag's paths, and the weights that stand before them, if any do."""
    words = words or []
    with suppress(ValueError):
        if words and len(words) % 2 == 0:
            return words[1::2], list(map(float, words[::2]))
    return words, None


def _is_prepared(path: str) -> bool:
    return any(os.path.isfile(f"{prefixes(path, kind)[0]}.idx") for kind in (False, True))


def find_data(args: Namespace) -> None:
    """Replace each raw path with the prefix that it will have. The work waits for validation."""
    if "raw_data" in args:  # Arguments may be validated twice.
        return
    args.raw_data, kinds = [], set()
    args.stage = "dpo" if args.is_pairwise_dataset and args.stage in (None, "sft") else args.stage
    is_asked = args.stage or args.is_instruction_dataset or args.handler_name or args.output_prefix
    is_asked = is_asked or getattr(args, "is_launcher", False)
    raw = [p for p in _paths(args) if os.path.exists(p) and not os.path.isfile(f"{p}.idx")]
    raw = [path for path in raw if path == args.output_prefix or not _is_prepared(path)]
    raw = [x for x in dict.fromkeys(raw) if is_asked and not x.endswith((".bin", ".idx"))]
    for number, path in enumerate(raw):
        name = os.path.basename(os.path.abspath(path)).partition(".")[0]
        prefix = (args.output_prefix or f"prepared/{name}") + (f"_{number}" if number else "")
        job = Preparation(path, prefix, args)
        args.raw_data.append((path, prefix))
        kinds.add(job.is_text)
        if job.is_paired != (args.stage == "dpo"):
            has = "preference pairs, which need" if job.is_paired else "no pairs, and the run has"
            raise AdapterError(f"{path} holds {has} --stage dpo.")
        ready = job.outputs if job.is_text else [prefix]
        for dest in PATHS:
            if given := getattr(args, dest):
                setattr(args, dest, [x for p in given for x in (ready if p == path else [p])])
    is_text = True in kinds or any(os.path.isfile(f"{path}.idx") for path in _paths(args))
    args.is_instruction_dataset |= False in kinds or bool(args.stage and not is_text)
    if not args.is_instruction_dataset:
        return
    args.has_text_too = is_text
    for prefix in _not_raw(args):  # An export prompts as the data was prepared.
        for name, value in prepared_flags(prefix).items():
            if name in ("prompt_type", "enable_thinking") and getattr(args, name) is None:
                setattr(args, name, value)
    args.neat_pack |= args.pack and args.stage == "dpo"  # No answer may see another pair.
    args.pack |= args.neat_pack
    if args.neat_pack or args.reset_attention_mask:
        args.dataloader_inter_document_masking = True


def check_instructions(args: Namespace) -> Iterator[str]:
    if args.has_text_too:
        yield "A data path holds plain text, and the run is on instructions. Use one kind."
        return
    for dest in PATHS:
        if not all(0 < weight < math.inf for weight in weighted(getattr(args, dest))[1] or ()):
            yield f"The weights of {flag_of(dest)} must be above 0."
    for path in _not_raw(args):
        own = prefixes(path, args.stage == "dpo")
        files = [prefix + end for prefix in own for end in (".bin", ".idx")]
        if not (missing := [file for file in files if not os.path.isfile(file)]):
            yield from filter(None, map(damage, own))
        elif os.path.isfile(f"{prefixes(path, args.stage != 'dpo')[0]}.idx"):
            yield f"{path} was prepared for --stage {'sft' if args.stage == 'dpo' else 'dpo'}."
        else:
            yield (
                f"The data path {path} is no raw file or folder, and {missing[0]} does not exist."
                f"{nearest_path(path)} Name raw data, or the prefix before _packed_."
            )


def _not_raw(args: Namespace) -> list[str]:
    return sorted(set(_paths(args)) - {prefix for _, prefix in args.raw_data})


def prepare(args: Namespace, reports: bool = True) -> None:
    for prefix in _not_raw(args) if args.is_instruction_dataset else ():
        check_prepared(prefix, args)
    for path, prefix in args.raw_data:
        job = Preparation(path, prefix, args)
        report = job.refresh(None if job.is_text else args.seq_length)
        if reports:
            logger.warning(report)
