"""A LoRA run's two kinds of weights, which may come from two checkpoints."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import get_checkpoint_name

from mindspeed_adapter.checkpoints.folder import RELEASE, is_same
from mindspeed_adapter.checkpoints.locate import locate, read_index
from mindspeed_adapter.checkpoints.names import LORA_BASE_VERSION, is_adapter, weight_names
from mindspeed_adapter.checkpoints.pickles import load_rank_file
from mindspeed_adapter.checkpoints.ranks import gather, raise_on_all_ranks
from mindspeed_adapter.checkpoints.saved_model import read_common_state
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.adapters import other_base
from mindspeed_adapter.lora.fingerprint import fingerprint
from mindspeed_adapter.messages import flag_of, log_rank_0
from mindspeed_adapter.models.weights import EMBEDDING
from mindspeed_adapter.patching.swap import swapped


@dataclass
class Stored:
    root: str
    folder: str  # Of the one iteration.
    has_base: bool
    has_adapters: bool
    is_release: bool
    saved: Any  # The arguments of the run that wrote it, if it says.


@contextmanager
def only(chunks: list, base: bool, adapters: bool) -> Iterator[None]:
    """Inside the block, the model saves and loads only these weights."""

    def listed(original: Callable, *args: Any, **kwargs: Any) -> dict:
        # Megatron's own sharding code reads the whole state of each submodule, not of the model.
        state = original(*args, **kwargs)
        for key in [key for key in state if not (adapters if is_adapter(key) else base)]:
            del state[key]
        return state

    def loaded(original: Callable, state: dict, strict: bool = True) -> Any:
        result = original(state, strict=False)
        missing = result.missing_keys
        missing[:] = [key for key in missing if (adapters if is_adapter(key) else base)]
        return result

    with ExitStack() as stack:
        for model in unwrap_model(chunks) if not (base and adapters) else ():
            changes = {
                "state_dict": partial(listed, model.state_dict),
                "sharded_state_dict": partial(listed, model.sharded_state_dict),
                "load_state_dict": partial(loaded, model.load_state_dict),
            }
            stack.enter_context(swapped(model, **changes))
        yield


def load_base_and_adapters(load: Callable[[], Any], chunks: list, args: Namespace) -> Any:
    """`load` is Megatron's, which follows `args.load`. A collective."""
    has_other = args.pretrained_checkpoint not in (None, args.hf_model)
    main = _inspect(args, args.load, args.exit_on_missing_checkpoint and not has_other)
    has_own = main is not None and main.has_adapters
    last = main if has_own or not args.lora_load else _inspect(args, args.lora_load)
    if args.lora_load and not (last and last.has_adapters):
        raise AdapterError(f"--lora-load {args.lora_load} is no checkpoint with LoRA adapters.")
    if last is None or not last.has_adapters:
        if main and not (args.finetune or main.is_release):
            raise AdapterError(
                f"{main.root} has no LoRA adapters to resume. To start from it, pass --finetune."
            )
        return _load_base(load, chunks, args, main)

    for dest in ("lora_r", "lora_alpha"):
        if (saved := getattr(last.saved, dest, None)) not in (None, getattr(args, dest)):
            raise AdapterError(
                f"{last.root} was trained with {flag_of(dest)} {saved:g}. Pass that."
            )
    if last.has_base:
        args.lora_base = getattr(last.saved, "lora_base", None)
        log_rank_0(f"{last.root} holds the frozen weights too. Loading both.")
    else:
        with swapped(args, **{"ckpt_step": None} | (_recorded_base(last, args) if has_own else {})):
            _load_base(load, chunks, args, None if has_own else main)
        _check_same_base(last, args)
    with swapped(args, load=last.root), only(chunks, last.has_base, adapters=True):
        return load()


def _recorded_base(adapters: Stored, args: Namespace) -> dict[str, Any]:
    """The arguments that load the iteration that they were trained over, unless one is named."""
    folder = Path((getattr(adapters.saved, "lora_base", None) or {}).get("checkpoint") or "")
    is_named = args.pretrained_checkpoint not in (None, args.hf_model)
    if not (folder.name and all(gather(folder.is_dir()))):
        return {}
    if is_named and not is_same(folder.parent, args.pretrained_checkpoint):
        return {}
    step = None if folder.name == "release" else int(folder.name.removeprefix("iter_"))
    return {"pretrained_checkpoint": str(folder.parent), "ckpt_step": step}


def _load_base(load: Callable[[], Any], chunks: list, args: Namespace, base: Stored | None) -> Any:
    # With no other, the Hugging Face model stands in as --pretrained-checkpoint.
    if base is None and not (args.hf_model and args.hf_model == args.pretrained_checkpoint):
        base = _inspect(args, args.pretrained_checkpoint)
        if base is None or not base.has_base:
            raise AdapterError(
                "LoRA would freeze random weights. Give it the base model, as --hf-model, --load "
                "or --pretrained-checkpoint."
            )
    # An export finds the frozen weights by this.
    args.lora_base = record = {"version": LORA_BASE_VERSION, "checkpoint": base and base.folder}
    with (
        swapped(args, load=base and base.root, finetune=True),
        only(chunks, base=True, adapters=bool(base and base.has_adapters)),
    ):
        result = load()
    record["fingerprint"] = fingerprint(chunks, args.unpadded_vocab_size)
    if args.lora_ckpt_filter is None:  # A base among this run's own checkpoints may be pruned.
        args.lora_ckpt_filter = not (base and is_same(base.root, args.save))
    return result


def _check_same_base(adapters: Stored, args: Namespace) -> None:
    record, now = getattr(adapters.saved, "lora_base", None), args.lora_base["checkpoint"]
    # fp16 rounds the same weights otherwise.
    if record and "fingerprint" in record and adapters.saved.fp16 == args.fp16:
        if record["fingerprint"] != args.lora_base["fingerprint"]:
            raise other_base(adapters.root, now or args.hf_model)
        return
    # Checkpoints are moved and copied, so two paths that differ are only a reason to say so.
    if record is None or (then := record["checkpoint"]) == now:
        return
    trained = f"{adapters.root} was trained over {then or 'the Hugging Face model'}"
    if then and not now:
        raise AdapterError(f"{trained}. Pass the folder above that as --pretrained-checkpoint.")
    log_rank_0(f"{trained}, and is now loaded over {now}.")


def _inspect(args: Namespace, root: str | None, is_required: bool = False) -> Stored | None:
    alone = {"pretrained_checkpoint": None, "finetune": False}
    with swapped(args, **alone, exit_on_missing_checkpoint=is_required):
        found = locate(args, root) if root else None
    if found is None:
        return None
    is_release = found.iteration == RELEASE
    with raise_on_all_ranks():
        if found.format == "torch":
            state = load_rank_file(get_checkpoint_name(root, found.iteration, is_release))
            keys = weight_names(state)
        else:
            state = read_common_state(found.folder)
            keys = list(read_index(found.folder).state_dict_metadata)
    holds = gather((EMBEDDING in keys, any(map(is_adapter, keys))))
    has_base, has_adapters = map(any, zip(*holds, strict=True))
    folder = str(found.folder.absolute())
    return Stored(str(root), folder, has_base, has_adapters, is_release, state.get("args"))
