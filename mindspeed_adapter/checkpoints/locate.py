"""Finding the checkpoint to load, and checking that every node has all of it."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training import checkpointing
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, Metadata

from mindspeed_adapter.checkpoints import folder as folders
from mindspeed_adapter.checkpoints.earlier_runs import check_fresh_start
from mindspeed_adapter.checkpoints.integrity import verify_archive, verify_shards
from mindspeed_adapter.checkpoints.legacy import extended
from mindspeed_adapter.checkpoints.names import is_optimizer
from mindspeed_adapter.checkpoints.pickles import reading_safely, require_whole
from mindspeed_adapter.checkpoints.ranks import gather, raise_on_all_ranks
from mindspeed_adapter.checkpoints.transfer import fetch
from mindspeed_adapter.data.nodes import has_shared_storage, is_first_on_node, node_name
from mindspeed_adapter.errors import AdapterError

RESTORE = "Restore it, or load another iteration with --ckpt-step."
UNSHARED = "If the nodes do not share this folder, pass --no-shared-storage."
OPTIONAL = {"finetune": False, "exit_on_missing_checkpoint": False}
_verified: set[tuple] = set()


@dataclass
class Located:
    root: Path
    iteration: int
    format: str | None  # None for the formats that only Megatron's FSDP writes.

    @property
    def folder(self) -> Path:
        return folders.iteration_folder(self.root, self.iteration)


def locate(args: Namespace, load: str | None) -> Located | None:
    """The checkpoint that Megatron will load, whole and the same on all ranks. A collective."""
    root, tracked = Path(load or ""), _agreed_iteration(Path(load)) if load else None
    is_elsewhere = args.ckpt_step or args.non_persistent_ckpt_type
    if tracked is None and args.pretrained_checkpoint:
        with raise_on_all_ranks():
            if load and not is_elsewhere:
                check_fresh_start(Namespace(**vars(args) | OPTIONAL), root)
        root = Path(args.pretrained_checkpoint)
        tracked = _agreed_iteration(root)
    iteration = args.ckpt_step or tracked
    if args.non_persistent_ckpt_type == "global":
        other = Path(args.non_persistent_global_ckpt_dir or root / "non_persistent")
        newest = _agreed_iteration(other)
        if newest is not None and newest >= (iteration or 0):
            root, tracked, iteration = other, newest, newest
    if iteration is None:
        with raise_on_all_ranks():
            if args.pretrained_checkpoint:
                check_fresh_start(Namespace(**vars(args) | {"load": str(root), "save": None}), root)
            elif load:
                check_fresh_start(args, root)
            elif (args.finetune or args.exit_on_missing_checkpoint) and not args.hf_model:
                raise AdapterError("There is no checkpoint to start from. Pass --load.")
        return None

    folder = folders.recovered_folder(root, iteration)
    gather(None)
    names = {path.name for path in folder.glob("*")}
    if not has_shared_storage():
        names = set().union(*gather(names))
    with raise_on_all_ranks():
        _require_files(folder, names)
    found = Located(root, iteration, _format(names, args))
    if found.format == "torch":
        _check_rank_files(found, names, args)
    elif found.format == "torch_dist":
        _check_shards(found, args)
    if not has_shared_storage():
        is_first = is_first_on_node()
        with raise_on_all_ranks():
            if is_first and tracked is not None and folders.read_tracker(root) != tracked:
                folders.write_tracker(root, tracked)
    return found


@contextmanager
def reading_alone(args: Namespace, root: Path, is_required: bool) -> Iterator[None]:
    """Around a read before the ranks meet: if it fails, name the damaged file.

    The check comes afterwards, since a node need not have the shards of the others yet.
    """
    iteration = args.ckpt_step or folders.read_tracker(root)
    if iteration is None and is_required and args.non_persistent_ckpt_type is None:
        raise AdapterError(
            f"There is no checkpoint in {root}. Correct the path, or remove "
            "--exit-on-missing-checkpoint."
        )
    folder = None if iteration is None else folders.recovered_folder(root, iteration)
    try:
        yield
    except AdapterError:
        raise
    except (Exception, CheckpointException):
        if folder:
            names = {path.name for path in folder.glob("*")}
            _require_files(folder, names)
            if _format(names, args) == "torch_dist":
                require_whole_shards(folder, is_shared=not args.no_shared_storage)
        raise


def _require_files(folder: Path, names: set[str]) -> None:
    if not names:
        raise AdapterError(f"The checkpoint {folder} is missing or empty. {RESTORE}")


def _agreed_iteration(root: Path) -> int | None:
    """The newest of the nodes' trackers. Each moves only after all nodes have the data."""
    with raise_on_all_ranks():
        own = folders.read_tracker(root)
    seen = gather(own)
    if None in seen and set(seen) != {None} and has_shared_storage():
        raise AdapterError(
            f"Rank {seen.index(None)} finds no checkpoint in {root}, and other ranks do. {UNSHARED}"
        )
    return max((iteration for iteration in seen if iteration is not None), default=None)


def _format(names: set[str], args: Namespace) -> str | None:
    if args.ckpt_format not in ("torch", "torch_dist"):
        return None
    is_torch = "metadata.json" not in names and any(n.startswith("mp_rank_") for n in names)
    return "torch" if is_torch else "torch_dist"


def _check_rank_files(found: Located, names: set[str], args: Namespace) -> None:
    def ranks_files() -> tuple[Path, set[str]]:
        release = found.iteration == folders.RELEASE
        own = Path(checkpointing.get_checkpoint_name(str(found.root), found.iteration, release))
        return own, set(gather(own.parent.name))

    held = {name for name in names if name.startswith("mp_rank_")}
    extended.FOLDERS.discard(found.folder)
    own, needed = ranks_files()
    fits = held == needed
    if not fits and args.moe_tp_extend_ep:
        extended.FOLDERS.add(found.folder)
        own, theirs = ranks_files()
        fits = held == theirs
    with raise_on_all_ranks():
        if not fits:
            raise AdapterError(
                f"{found.folder} has the rank folders {_some(held)}, but "
                f"--tensor-model-parallel-size {args.tensor_model_parallel_size} "
                f"--pipeline-model-parallel-size {args.pipeline_model_parallel_size} "
                f"--expert-model-parallel-size {args.expert_model_parallel_size} needs "
                f"{_some(needed)}. A `torch` checkpoint loads only under the layout that saved "
                "it, with --moe-tp-extend-ep if that was given. Use that layout, restore what is "
                "missing, or move the weights with `mindspeed-adapter export-hf` and --hf-model."
            )
    if not has_shared_storage():
        fetch(found.folder, lambda name: found.folder / name == own or folders.is_common(name))
    with raise_on_all_ranks():
        require_whole(own)
        if _is_new(own):
            verify_archive(own)


def _check_shards(found: Located, args: Namespace) -> None:
    if not has_shared_storage():
        fetch(found.folder, lambda name: True)
    is_first = is_first_on_node()
    with raise_on_all_ranks():
        if is_first:
            require_whole_shards(found.folder, is_shared=has_shared_storage())
    skips = args.finetune or args.no_load_optim
    # The ranks that read one copy of the files share it out.
    nodes = gather("" if has_shared_storage() else node_name())
    rank = dist.get_rank() if dist.is_initialized() else 0
    share = slice(nodes[:rank].count(nodes[rank]), None, nodes.count(nodes[rank]))
    with raise_on_all_ranks():
        if _is_new(found.folder / ".metadata", skips):
            index = read_index(found.folder)
            verify_shards(found.folder, index, lambda key: not (skips and is_optimizer(key)), share)


def _is_new(path: Path, *more: Any) -> bool:
    """A launch locates its checkpoint several times, and verifies it once."""
    key = (path.resolve(), path.stat().st_ctime_ns, *more)
    is_new = key not in _verified
    _verified.add(key)
    return is_new


def read_index(folder: Path) -> Metadata:
    """The `.metadata` of a `torch_dist` checkpoint."""
    try:
        with reading_safely():
            return FileSystemReader(folder).read_metadata()
    except Exception as error:  # A damaged pickle can raise anything.
        raise AdapterError(
            f"The checkpoint file {folder / '.metadata'} is missing, truncated or damaged "
            f"({error}). {RESTORE}"
        ) from error


def require_whole_shards(folder: Path, is_shared: bool = True) -> None:
    """Refuse a `torch_dist` checkpoint with a file that is shorter than its index says."""
    ends: dict[str, int] = {}
    for part in read_index(folder).storage_data.values():
        ends[part.relative_path] = max(ends.get(part.relative_path, 0), part.offset + part.length)
    config = folder / "metadata.json"
    if not config.is_file() or not config.read_bytes().rstrip().endswith(b"}"):
        raise AdapterError(f"The checkpoint file {config} is missing or truncated. {RESTORE}")
    for name, end in sorted(ends.items()):
        path = folder / name
        if not path.is_file():
            hint = f" {UNSHARED}" if is_shared else ""
            raise AdapterError(f"The checkpoint file {path} is missing. {RESTORE}{hint}")
        if (size := path.stat().st_size) < end:
            raise AdapterError(
                f"The checkpoint file {path} is truncated: it has {size} of {end} bytes. {RESTORE}"
            )


def _some(names: set[str]) -> str:
    ordered = sorted(names)
    if len(ordered) <= 4:
        return ", ".join(ordered)
    return f"{ordered[0]} to {ordered[-1]} ({len(ordered)} in all)"
