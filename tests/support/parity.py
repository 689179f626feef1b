"""Three steps of Megatron's own training loop, held to a transformers model.

`reference` trains the transformers model. `errors` trains ours from the same weights on the same
tokens under some layout, and measures the distance. Nothing here uses the product's converter.
"""

import re
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mindspeed_adapter.patching import wrap
from tests.support.ranks import run_ranks
from tests.support.training import words

STEPS, MICRO_BATCH, GLOBAL_BATCH = 3, 2, 8
LR, DECAY, CLIP, BETAS = 1e-3, 0.1, 0.5, (0.9, 0.95)
# Adam divides by |g| + eps. With the usual 1e-8 it would turn rounding noise into whole steps.
EPS = 1e-5
FP32 = {"loss": 1e-5, "gradient": 2e-5, "weight": 1e-5}

TRAINING = f"""
    --micro-batch-size {MICRO_BATCH} --global-batch-size {GLOBAL_BATCH} --train-iters {STEPS}
    --lr {LR} --lr-decay-style constant --weight-decay {DECAY} --clip-grad {CLIP}
    --adam-beta1 {BETAS[0]} --adam-beta2 {BETAS[1]} --adam-eps {EPS}
    --attention-dropout 0 --hidden-dropout 0 --eval-iters 0 --eval-interval 1000 --log-interval 1
    --num-workers 0 --no-one-logger --tokenizer-type NullTokenizer --make-vocab-size-divisible-by 1
"""


@dataclass
class Reference:
    """Tensors are whole, under Megatron's names with global layer and expert numbers."""

    flags: str
    samples: list[dict]
    initial: dict
    losses: torch.Tensor  # [steps * global batch, S]
    gradients: list[dict]
    final: dict
    is_loaded: bool = False  # Whether the run must have loaded `initial` by itself.


def make_samples(vocab, length):
    """Random tokens, under loss masks that weigh the samples unevenly."""
    generator = torch.Generator().manual_seed(0)
    samples = []
    for index in range(STEPS * GLOBAL_BATCH):
        text = torch.randint(vocab, (length + 1,), generator=generator)
        mask = torch.rand(length, generator=generator) < 0.3 + 0.2 * (index % 4)
        mask[-1] = True
        sample = {"tokens": text[:-1], "labels": text[1:], "position_ids": torch.arange(length)}
        samples.append(sample | {"loss_mask": mask.float()})
    return samples


def reference(model, to_megatron, flags, length, extra_loss=None, after_step=None, adjust=None):
    """Train `model`. `to_megatron(tensors)` renames and fuses a dict keyed like its state.

    `extra_loss(batch)` is added to each micro-batch's mean loss, after its forward pass.
    `after_step()` may update buffers. `adjust(model)` may change the random weights.
    """
    torch.manual_seed(0)
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        # Norm weights of exactly 1 and biases of 0 would hide mistakes.
        torch.nn.init.normal_(parameter, mean=float("norm" in name and "weight" in name), std=0.1)
    if adjust is not None:
        adjust(model)

    stored = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    for buffer in buffers.values():
        if buffer.is_floating_point():
            torch.nn.init.normal_(buffer, std=0.05)
        else:  # Each token's experts.
            scores = torch.rand(len(buffer), model.config.num_local_experts)
            buffer.copy_(scores.topk(buffer.shape[1]).indices)

    def snapshot(read):
        tensors = {name: read(p) for name, p in parameters.items()} | buffers
        return to_megatron({name: x.detach().clone() for name, x in tensors.items()})

    is_decayed = {
        p: p.dim() > 1 and not name.endswith("_proj_bias") for name, p in parameters.items()
    }
    groups = [
        {"params": [p for p, x in is_decayed.items() if x], "weight_decay": DECAY},
        {"params": [p for p, x in is_decayed.items() if not x], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=BETAS, eps=EPS, foreach=False)
    samples = make_samples(model.config.vocab_size, length)
    initial, losses, gradients = snapshot(lambda p: p), [], []
    for start in range(0, len(samples), MICRO_BATCH):
        batch = torch.utils.data.default_collate(samples[start : start + MICRO_BATCH])
        logits = model(batch["tokens"]).logits
        losses.append(F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none"))
        mean = (losses[-1] * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
        if extra_loss is not None:
            mean = mean + extra_loss(batch)
        (mean * MICRO_BATCH / GLOBAL_BATCH).backward()
        if (start + MICRO_BATCH) % GLOBAL_BATCH == 0:
            gradients.append(snapshot(lambda p: p.grad if p.requires_grad else p))
            torch.nn.utils.clip_grad_norm_(parameters.values(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            if after_step is not None:
                after_step()
    flags += f" --seq-length {length} --padded-vocab-size {model.config.vocab_size}"
    flags += f" --vocab-size {model.config.vocab_size}"
    return Reference(
        flags, samples, initial, torch.cat(losses).detach(), gradients, snapshot(lambda p: p)
    )


def errors(expected, world_size, *flags, prepare=None, run=run_ranks):
    """The worst error of any rank: per-token `loss` and final `weight` as absolute differences,
    and `gradient` relative to its tensor's largest entry. `prepare` runs first on each rank.
    `run` starts the ranks, and so chooses the platform.
    """
    results = run(world_size, train_and_compare, expected, words(*flags), prepare).results
    assert {name for _, names in results for name in names} == expected.final.keys()
    return {kind: max(found[kind] for found, _ in results if kind in found) for kind in FP32}


def assert_parity(expected, world_size, *flags, bounds=FP32, **options):
    found = errors(expected, world_size, *flags, **options)
    assert all(found[kind][0] <= bounds[kind] for kind in bounds), found


def train_and_compare(expected, flags, prepare=None):
    """On one rank. Returns {kind: (error, where)}, and the names of the rank's parameters."""
    from megatron.core import mpu
    from megatron.training import get_args
    from megatron.training.arguments import parse_and_validate_args

    from mindspeed_adapter.training import gpt

    if prepare is not None:
        prepare()
    worst, parameters, losses = {}, {}, []

    def note(kind, where, difference, scale=1.0):
        if difference.numel():
            error = difference.abs().max().nan_to_num(torch.inf).item() / scale
            worst[kind] = max(worst.get(kind, (0.0, "")), (error, where))

    @wrap("megatron.training.training:setup_model_and_optimizer", reason="Same start, and a probe.")
    def start_from_reference(original, *args, **kwargs):
        chunks, optimizer, scheduler = original(*args, **kwargs)
        parameters.update(named_globally(chunks))
        for (name, _), parameter in parameters.items():
            first = local_part(expected.initial[name], parameter, name)
            assert not expected.is_loaded or torch.equal(parameter.cpu(), first), name
            parameter.data.copy_(first)
        optimizer.reload_model_params()
        step, gradients = optimizer.step, iter(expected.gradients)

        def compare_and_step():
            wanted, scale = next(gradients), optimizer.get_loss_scale()
            for (name, _), parameter in parameters.items():
                if not parameter.requires_grad:
                    continue
                found = (parameter.main_grad / scale).cpu()
                difference = found - local_part(wanted[name], parameter, name)
                owned = difference.flatten()[reduced_range(optimizer, parameter)]
                # An expert that received no token must have a gradient of exactly zero.
                note("gradient", name, owned, wanted[name].abs().max().item() or 1e-30)
            return step()

        optimizer.step = compare_and_step
        return chunks, optimizer, scheduler

    def record(*args, original=gpt.masked_loss):
        losses.append(args[-1].detach().float().to("cpu", copy=True))
        return original(*args)

    gpt.masked_loss = record
    sys.argv = ["parity", *words(TRAINING, expected.flags, flags)]

    def datasets(sizes, vp_stage=None):
        return expected.samples, None, None

    datasets.is_distributed = True  # As the launchers' are.
    gpt.train(parse_and_validate_args(), datasets)

    for (name, _), parameter in parameters.items():
        final = local_part(expected.final[name], parameter, name)
        note("weight", name, parameter.data.cpu() - final)
    if losses:
        batches = expected.losses.unflatten(
            0, (-1, mpu.get_data_parallel_world_size(), MICRO_BATCH)
        )
        wanted = batches[:, mpu.get_data_parallel_rank()]
        size, rank = mpu.get_context_parallel_world_size(), mpu.get_context_parallel_rank()
        if get_args().hybrid_layer_pattern or get_args().linear_attention_freq:
            wanted = wanted.chunk(size, -1)[rank]
        elif wanted.shape[-1] > losses[0].shape[-1]:
            chunks = wanted.chunk(2 * size, -1)
            wanted = torch.cat((chunks[rank], chunks[-1 - rank]), -1)
        note("loss", "per token", torch.stack(losses) - wanted)
    return worst, [name for name, _ in parameters]


def named_globally(chunks):
    """Yield ((name, chunk), tensor) for parameters and routers' biases.

    Layers and experts are numbered over the whole model. Grouped experts, `linear_fc1.weight3`,
    take the names of sequential ones, `local_experts.3.linear_fc1.weight`.
    """
    from megatron.core import mpu
    from megatron.core.utils import unwrap_model

    for index, model in enumerate(unwrap_model(chunks)):
        stored = model.state_dict()
        biases = [x for x in model.named_buffers() if "expert_bias" in x[0] and x[0] in stored]
        for name, parameter in (*model.named_parameters(), *biases):
            name = local_norm_name(name)
            name = re.sub(r"experts\.(linear_fc.\.\D+)(\d+)$", r"experts.local_experts.\2.\1", name)
            if expert := re.match(r"(.*\.local_experts\.)(\d+)(.*)", name):
                each = model.config.num_moe_experts // mpu.get_expert_model_parallel_world_size()
                number = mpu.get_expert_model_parallel_rank() * each + int(expert[2])
                name = f"{expert[1]}{number}{expert[3]}"
            if layer := re.match(r"decoder\.layers\.(\d+)(.*)", name):
                number = model.decoder.layers[int(layer[1])].layer_number - 1
                name = f"decoder.layers.{number}{layer[2]}"
            elif name == "output_layer.weight" and model.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"
            yield (name, index), parameter


def local_norm_name(name):
    """Of a norm that Transformer Engine's layout holds in the next linear layer."""
    holders = {
        "self_attention.linear_qkv": "input_layernorm",
        "mlp.linear_fc1": "pre_mlp_layernorm",
        "linear_q_up_proj": "q_layernorm",
        "linear_kv_up_proj": "kv_layernorm",
    }
    for holder, norm in holders.items():
        name = name.replace(f"{holder}.layer_norm_", f"{norm}.")
    return name


def local_part(whole, parameter, name=""):
    """This tensor-parallel rank's slice. With a stride, each component is cut by itself."""
    from megatron.core import mpu

    if whole.shape == parameter.shape:
        return whole
    is_expert = ".experts." in name
    group = (
        mpu.get_expert_tensor_parallel_group if is_expert else mpu.get_tensor_model_parallel_group
    )()
    size, rank = group.size(), group.rank()
    if sizes := getattr(parameter, "partition_sizes", None):
        return torch.cat([x.chunk(size)[rank] for x in whole.split([size * n for n in sizes])])
    pieces = whole.chunk(size * getattr(parameter, "partition_stride", 1), parameter.partition_dim)
    return torch.cat(pieces[rank::size], parameter.partition_dim)


def reduced_range(optimizer, parameter):
    """The distributed optimizer reduces only the part of a gradient that this rank updates."""
    if not optimizer.config.use_distributed_optimizer:
        return slice(None)
    for each in getattr(optimizer, "chained_optimizers", [optimizer]):
        if parameter in each.model_param_gbuf_map:
            owned = each._get_model_param_range_map(parameter)["param"]
            return slice(owned.start, owned.end)
    return slice(0)
