"""Direct preference optimisation's flags."""

import math
from argparse import Namespace
from collections.abc import Iterator

from mindspeed_adapter import features
from mindspeed_adapter.features import Feature

feature = Feature("dpo")

feature.flag(
    "--dpo-loss-type",
    "`simpo` has no reference model. It and `ipo` take the mean over an answer's tokens.",
    choices=["sigmoid", "hinge", "ipo", "simpo"],
    default="sigmoid",
)
feature.flag("--dpo-beta", "Multiplies a pair's margin.", type=float, default=0.1)
feature.flag(
    "--dpo-label-smoothing", "The share of pairs taken to be wrong.", type=float, default=0.0
)
feature.flag("--simpo-gamma", "The margin that SimPO asks for.", type=float, default=0.5)
feature.flag(
    "--pref-ftx", "Adds this times the chosen answer's mean token loss.", type=float, default=0.0
)
feature.flag(
    "--ref-model",
    "A Hugging Face model or a checkpoint. By default, the weights that the run started from.",
    type=str,
)
feature.flag(
    "--refer-model-iter", "The iteration of that checkpoint. By default, its last.", type=int
)
OF_DPO = list(feature.flags)
feature.toggle("--is-pairwise-dataset", "`--stage dpo`.", status="alias")


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    given, kind = [flag.name for flag in OF_DPO if flag.is_set(args)], args.dpo_loss_type
    if args.stage != "dpo":
        if given:
            yield f"{', '.join(given)} would have no effect. Add --stage dpo."
        return
    is_read = {
        "--dpo-label-smoothing": kind in ("sigmoid", "simpo"),
        "--simpo-gamma": kind == "simpo",
        "--ref-model": kind != "simpo",
        "--refer-model-iter": args.ref_model,
    }
    if idle := [name for name in given if not is_read.get(name, True)]:
        yield f"{', '.join(idle)} would have no effect on this {kind} loss. Remove it."
    if not (0 < args.dpo_beta < math.inf and 0 <= args.dpo_label_smoothing < 0.5):
        yield "--dpo-beta must be above 0, and --dpo-label-smoothing from 0 to below 0.5."
    if not (0 <= args.pref_ftx < math.inf and math.isfinite(args.simpo_gamma)):
        yield "--pref-ftx must be 0 or more, and --simpo-gamma a number."
    if args.refer_model_iter is not None and args.refer_model_iter < 1:
        yield "--refer-model-iter must be at least 1. For the last iteration, remove it."
    if args.non_persistent_ckpt_type and kind != "simpo":
        yield "A resume finds DPO's reference by --save. Remove --non-persistent-ckpt-type."
    if args.mtp_num_layers:
        yield "DPO trains no prediction layers. Remove --mtp-num-layers."
    if not args.is_instruction_dataset and args.data_path and not features.dry_run:
        yield "--stage dpo needs preference pairs, and --data-path is plain text."
    if not (args.hf_model or args.load or args.pretrained_checkpoint or features.dry_run):
        yield "DPO starts from a trained model. Pass --hf-model or --load."
