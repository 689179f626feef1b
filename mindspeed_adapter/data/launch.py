"""A launch's data paths: which are raw, whether they exist, and preparing them."""

import os
from argparse import Namespace
from collections.abc import Iterator

from mindspeed_adapter.data.indexed import damage
from mindspeed_adapter.data.instructions import prefixes
from mindspeed_adapter.data.preparation import Preparation
from mindspeed_adapter.data.record import check_prepared, prepared_flags
from mindspeed_adapter.messages import logger

PATHS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")


def _paths(args: Namespace) -> list[str]:
    return [path for dest in PATHS for path in getattr(args, dest) or ()]


def _is_prepared(path: str) -> bool:
    return os.path.isfile(f"{prefixes(path)[0]}.idx")


def find_data(args: Namespace) -> None:
    """Replace each raw path with the prefix that it will have. The work waits for validation."""
    if "raw_data" in args:  # Arguments may be validated twice.
        return
    args.raw_data, kinds = [], set()
    is_asked = args.stage or args.is_instruction_dataset or args.handler_name or args.output_prefix
    raw = [p for p in _paths(args) if os.path.exists(p) and not os.path.isfile(f"{p}.idx")]
    raw = [path for path in raw if path == args.output_prefix or not _is_prepared(path)]
    raw = list(dict.fromkeys(raw)) if is_asked else []
    for number, path in enumerate(raw):
        name = os.path.basename(os.path.abspath(path)).partition(".")[0]
        prefix = (args.output_prefix or f"prepared/{name}") + (f"_{number}" if number else "")
        job = Preparation(path, prefix, args)
        args.raw_data.append((path, prefix))
        kinds.add(job.is_text)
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
    args.pack |= args.neat_pack
    if args.neat_pack or args.reset_attention_mask:
        args.dataloader_inter_document_masking = True


def check_instructions(args: Namespace) -> Iterator[str]:
    if args.has_text_too:
        yield "A data path holds plain text, and the run is on instructions. Use one kind."
        return
    for path in _not_raw(args):
        files = [prefix + end for prefix in prefixes(path) for end in (".bin", ".idx")]
        if missing := [file for file in files if not os.path.isfile(file)]:
            yield (
                f"The data path {path} is no raw file or folder, and {missing[0]} does not exist. "
                "Name raw data, or the prefix before _packed_, with no weights."
            )
        else:
            yield from filter(None, map(damage, prefixes(path)))


def _not_raw(args: Namespace) -> list[str]:
    return sorted(set(_paths(args)) - {prefix for _, prefix in args.raw_data})


def prepare(args: Namespace) -> None:
    for prefix in _not_raw(args) if args.is_instruction_dataset else ():
        check_prepared(prefix, args)
    for path, prefix in args.raw_data:
        job = Preparation(path, prefix, args)
        logger.warning(job.refresh(None if job.is_text else args.seq_length))
