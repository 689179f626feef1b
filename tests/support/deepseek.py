"""A small DeepSeek-V3 in transformers, and the flags of the same model.

transformers has no bias update, auxiliary loss or multi-token prediction. `Trainer` adds them, as
the plain formulas of the DeepSeek-V3 report.
"""

import functools
from collections import defaultdict

import torch
import torch.nn.functional as F
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

from tests.support import parity
from tests.support.names import to_megatron

LAYERS, HIDDEN, HEADS, MLP, VOCAB, LENGTH = 4, 32, 4, 40, 60, 22
Q_RANK, KV_RANK, PLAIN, ROTARY, VALUE = 14, 10, 6, 12, 8
EXPERTS, TOP_K, EXPERT_MLP, SHARED, DENSE = 12, 4, 10, 2, 1
BIAS_RATE, AUX, MTP_FACTOR = 0.01, 0.3, 0.7

SPEC = "--spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec"
# Each differs from its default, and between them they touch all three bands of frequencies.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 8,
    "beta_slow": 2,
    "mscale": 1.5,
    "mscale_all_dim": 0.5,
}
YARN_FLAGS = """
    --rope-scaling-type yarn --rope-scaling-factor 4 --beta-fast 8 --beta-slow 2
    --rope-scaling-original-max-position-embeddings 128
    --rope-scaling-mscale 1.5 --rope-scaling-mscale-all-dim 0.5
"""
FLAGS = f"""
    --num-layers {LAYERS} --hidden-size {HIDDEN} --ffn-hidden-size {MLP}
    --num-attention-heads {HEADS} --normalization RMSNorm --norm-epsilon 1e-6 --swiglu
    --disable-bias-linear --untie-embeddings-and-output-weights
    --position-embedding-type rope --rotary-base 100 --max-position-embeddings 512
    --multi-latent-attention --qk-layernorm --kv-lora-rank {KV_RANK} --qk-head-dim {PLAIN}
    --qk-pos-emb-head-dim {ROTARY} --v-head-dim {VALUE}
"""
EXPERT_FLAGS = f"""
    --num-experts {EXPERTS} --moe-router-topk {TOP_K} --moe-ffn-hidden-size {EXPERT_MLP}
    --n-shared-experts {SHARED} --first-k-dense-replace {DENSE} --moe-layer-freq 1
    --moe-router-score-function sigmoid --moe-router-num-groups 4 --moe-router-group-topk 2
    --moe-router-topk-scaling-factor 2.5 --norm-topk-prob --moe-router-dtype fp32
    --moe-router-enable-expert-bias --moe-router-bias-update-rate {BIAS_RATE}
    --moe-router-load-balancing-type none --moe-token-dispatcher-type alltoall
"""


def prediction_layer(config):
    norms = {x: modeling.DeepseekV3RMSNorm(HIDDEN) for x in ("enorm", "hnorm", "final_layernorm")}
    projection = torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
    layer = modeling.DeepseekV3DecoderLayer(config, LAYERS)
    return torch.nn.ModuleDict(norms | {"eh_proj": projection, "layer": layer})


def ahead(x, steps):
    """Position t gets what position t + steps has, or 0 past the end. x: [B, S]."""
    return F.pad(x[:, steps:], (0, steps))


class Trainer:
    """`logged` holds each micro-batch's extra losses, under their names in Megatron's log."""

    def __init__(self, model, balancing, depths, before_norms):
        self.model, self.balancing, self.before_norms = model, balancing, before_norms
        layers = torch.nn.ModuleList(prediction_layer(model.config) for _ in range(depths))
        model.mtp = torch.nn.ModuleDict({"layers": layers})
        self.logits, self.counts, self.logged = {}, defaultdict(int), defaultdict(list)
        model.model.norm.register_forward_hook(
            lambda *call: vars(self).update(hidden=call[1][0] if before_norms else call[2])
        )
        for module in model.modules():
            if isinstance(module, modeling.DeepseekV3TopkRouter):
                module.register_forward_hook(self.watch)

    def watch(self, router, _, output):
        self.logits[router] = output[0].view(parity.MICRO_BATCH, LENGTH, EXPERTS)
        self.counts[router] += output[2].flatten().bincount(minlength=EXPERTS)

    def update_biases(self):
        for router, counts in self.counts.items():
            router.e_score_correction_bias += BIAS_RATE * (counts.float().mean() - counts).sign()
        self.counts.clear()

    def extra_loss(self, batch):
        loss = self.prediction_loss(batch)
        if self.balancing:
            each = torch.stack([self.balance(logits) for logits in self.logits.values()])
            self.logged[self.balancing].append(each.mean().item())
            loss = loss + AUX * each.sum()
        return loss

    def balance(self, logits):
        """The sum of f_i P_i over the experts, for each sequence or for the whole micro-batch."""
        if self.balancing == "load_balancing_loss":
            logits = logits.flatten(0, 1)[None]
        scores = logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True)
        picks = F.one_hot(scores.topk(TOP_K).indices, EXPERTS).sum((1, 2))
        shares = picks * EXPERTS / (TOP_K * logits.shape[1])
        return (shares * scores.mean(1)).sum(-1).mean()

    def prediction_loss(self, batch):
        body, depths, hidden, total = self.model.model, self.model.mtp.layers, self.hidden, 0
        rotary = body.rotary_emb(hidden, batch["position_ids"])
        future = torch.full((LENGTH, LENGTH), -torch.inf).triu(1)
        for steps, depth in enumerate(depths, 1):
            embedded = body.embed_tokens(ahead(batch["tokens"], steps))
            hidden = depth.eh_proj(torch.cat((depth.enorm(embedded), depth.hnorm(hidden)), -1))
            hidden = depth.layer(hidden, future, position_embeddings=rotary)
            normed = depth.final_layernorm(hidden)
            hidden = hidden if self.before_norms else normed
            labels, mask = (ahead(batch[name], steps) for name in ("labels", "loss_mask"))
            losses = F.cross_entropy(self.model.lm_head(normed).mT, labels, reduction="none")
            mean = (losses * mask).sum() / mask.sum()
            self.logged[f"mtp_{steps} loss"].append(mean.item())
            total = total + MTP_FACTOR / len(depths) * mean
        return total


@functools.cache
def trained(q_rank=Q_RANK, yarn=True, experts=True, balancing=None, depths=0, before_norms=False):
    """The `parity.Reference`, and `Trainer.logged`."""
    config = DeepseekV3Config(
        num_hidden_layers=LAYERS,
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        vocab_size=VOCAB,
        q_lora_rank=q_rank,
        kv_lora_rank=KV_RANK,
        qk_nope_head_dim=PLAIN,
        qk_rope_head_dim=ROTARY,
        v_head_dim=VALUE,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=EXPERT_MLP,
        n_shared_experts=SHARED,
        first_k_dense_replace=DENSE if experts else LAYERS + 1,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
        rms_norm_eps=1e-6,
        max_position_embeddings=512,
        rope_parameters=dict(YARN) if yarn else {"rope_type": "default", "rope_theta": 100.0},
        use_cache=False,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    flags = [FLAGS, YARN_FLAGS * yarn, EXPERT_FLAGS * experts]
    if q_rank:
        flags.append(f"--q-lora-rank {q_rank}")
    if balancing:
        flags.append(f"--moe-aux-loss-coeff {AUX}")
    if depths:
        flags.append(f"--mtp-num-layers {depths} --mtp-loss-scaling-factor {MTP_FACTOR}")
    trainer = Trainer(DeepseekV3ForCausalLM(config), balancing, depths, before_norms)
    flags += ["--mtp-before-final-norm"] * before_norms
    hooks = (trainer.extra_loss, trainer.update_biases)
    expected = parity.reference(trainer.model, to_megatron, " ".join(flags), LENGTH, *hooks)
    return expected, trainer.logged


def reference(**options):
    return trained(**options)[0]
