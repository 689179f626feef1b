"""A script on mcore-bridge, which never names the adapter. Arguments: a folder, then cases.

A case is `model:layout`. Each loads the model, takes one Adam step, and exports it.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from mcore_bridge import (
    ModelConfig,
    get_mcore_model,
    hf_to_mcore_config,
    set_random_seed,
    split_cp_inputs,
)
from megatron.core import mpu
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from transformers import AutoConfig

LAYOUTS = {
    "one": {},
    "SP": {"tensor_model_parallel_size": 2},
    "PP": {"pipeline_model_parallel_size": 2},
    "EP": {"expert_model_parallel_size": 2},
    "CP": {"context_parallel_size": 2},
}


def inputs(documents, is_packed):
    """The model's arguments, and the places of this rank's tokens in the joined documents."""
    lengths = torch.tensor([len(each) for each in documents])
    places = torch.arange(lengths.sum())
    if not is_packed:
        tokens = torch.stack(documents)
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        return {"input_ids": tokens, "position_ids": positions}, places.view_as(tokens)
    ends, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    packed = PackedSeqParams(
        "thd", cu_seqlens_q=ends, cu_seqlens_kv=ends, max_seqlen_q=longest, max_seqlen_kv=longest
    )
    own = split_cp_inputs(places[None], ends, -1)
    positions = torch.cat([torch.arange(length) for length in lengths])
    given = {"input_ids": torch.cat(documents)[own], "position_ids": positions[own]}
    return given | {"packed_seq_params": packed}, own


def run(folder, layout):
    sizes = LAYOUTS[layout]
    mpu.initialize_model_parallel(**sizes)
    set_random_seed(1)
    options = hf_to_mcore_config(AutoConfig.from_pretrained(folder)) | sizes
    options |= {"params_dtype": torch.float32, "pipeline_dtype": torch.float32}
    options |= {"sequence_parallel": layout == "SP", "calculate_per_token_loss": True}
    options |= {"moe_aux_loss_coeff": 0.0, "moe_router_bias_update_rate": 0.0}
    config = ModelConfig(**options, overlap_p2p_comm=False)
    (model,) = get_mcore_model(config)
    config.bridge.load_weights([model], str(folder))
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    job = torch.load(folder / "job.pt")
    optimizer = get_megatron_optimizer(OptimizerConfig(**job["optimizer"]), [wrapped])
    config.finalize_model_grads_func = finalize_model_grads
    documents = job["packed" if layout == "CP" else "batch"]
    given, places = inputs([each[:-1] for each in documents], layout == "CP")
    labels, found = torch.cat([each[1:] for each in documents])[places], {}

    def loss_of(logits):
        found.update(places=places.flatten(), logits=logits.detach().flatten(0, 1))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return loss, torch.tensor(labels.numel(), dtype=torch.int), {}

    def forward(_, chunk):
        return chunk(**given, attention_mask=None, runtime_gather_output=True), loss_of

    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=[wrapped],
        num_microbatches=1,
        seq_length=labels.shape[1],
        micro_batch_size=len(labels),
    )
    optimizer.step()
    found["weights"] = {name: x.clone() for name, x in config.bridge.export_weights([model])}
    torch.save(found, folder / f"{layout}-{dist.get_rank()}.pt")
    mpu.destroy_model_parallel()


if __name__ == "__main__":
    dist.init_process_group("nccl", rank=int(os.environ["RANK"]))
    for case in sys.argv[2:]:
        name, layout = case.split(":")
        run(Path(sys.argv[1], name), layout)
