"""The RL losses as plain formulas, on a transformers model."""

import torch
from transformers import AutoModelForCausalLM

TEMPERATURE = 0.8
BASE = {
    "advantage_estimator": "grpo",
    "eps_clip": 0.1,
    "eps_clip_high": 0.25,
    "use_tis": False,
    "tis_clip_low": 0.0,
    "tis_clip": 2.0,
    "kl_loss_type": "k1",
    "kl_loss_coef": 0.0,
    "entropy_coef": 0.0,
}


def load(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **eager)


def scores(model, sample):
    tokens = torch.tensor(sample.tokens)
    logits = model(tokens[None]).logits[0, sample.prompt_length - 1 : -1] / TEMPERATURE
    every = logits.log_softmax(1)
    chosen = every.gather(1, tokens[sample.prompt_length :, None])[:, 0]
    return chosen, -(every.exp() * every).sum(1)


def plain_loss(model, cases, o):
    total = 0
    for sample, old, ref in cases:
        now, entropy = scores(model, sample)
        if not len(now):
            continue
        ratio = ((now - old).mean() if o.advantage_estimator == "gspo" else now - old).exp()
        clipped = ratio.clamp(1 - o.eps_clip, 1 + o.eps_clip_high)
        policy = torch.maximum(-ratio * sample.advantage, -clipped * sample.advantage)
        if o.use_tis:
            policy = policy * (old - torch.tensor(sample.engine)).exp().clamp(
                o.tis_clip_low, o.tis_clip
            )
        d = ref - now
        k3 = d.exp() - 1 - d
        kl = {"k1": -d, "k2": d**2 / 2, "k3": k3, "low_var_kl": k3.clamp(-10, 10)}[o.kl_loss_type]
        total = total + (policy - o.entropy_coef * entropy + o.kl_loss_coef * kl).mean()
    return total / len(cases)
