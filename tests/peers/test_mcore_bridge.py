"""mcore-bridge's models give transformers' logits, and its weights after one Adam step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hf import models, moe_models
from tests.peers.environments import python_of
from tests.support.training import ROOT, torchrun

pytestmark = pytest.mark.across

YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
# As published, two experts for each chosen group. Megatron scores a group by that many.
ROUTER = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "scoring_func": "sigmoid"}
MODELS = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {"head_dim": 12}),
    "qwen3-yarn": ("qwen3", {"head_dim": 12, "rope_scaling": YARN}),
    "qwen3-moe": moe_models.KINDS["qwen3"],
    "deepseek-v3": ("deepseek_v3", moe_models.KINDS["kimi"][1] | ROUTER),
}
# With a small epsilon, Adam's first step would show only each gradient's sign.
LR, EPS = 1e-2, 1e-2
QUICK = "llama:CP qwen3-yarn:CP qwen3:SP qwen3-moe:EP deepseek-v3:PP deepseek-v3:CP".split()  # noqa: SIM905
OTHERS = [
    case
    for name, (_, entries) in MODELS.items()
    for layout in ["SP", "PP", "CP", *["EP"] * ("moe_intermediate_size" in entries)]
    if (case := f"{name}:{layout}") not in QUICK
]


def stepped(model, documents, folder):
    """Logits [tokens, vocabulary], and the saved weights after a step."""
    model = copy.deepcopy(model)
    logits = torch.cat([model(each[None, :-1]).logits[0] for each in documents])
    F.cross_entropy(logits, torch.cat([each[1:] for each in documents])).backward()
    torch.optim.Adam(model.parameters(), LR, eps=EPS).step()
    model.save_pretrained(folder)
    return logits.detach(), models.tensors(folder)


def prepare(name, folder):
    model_type, entries = MODELS[name]
    config = AutoConfig.for_model(model_type, **copy.deepcopy(moe_models.SIZES | entries))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, **eager)
    torch.manual_seed(0)
    for key, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in key), std=0.2)
    for key, buffer in model.named_buffers():
        if key.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    model.save_pretrained(folder)
    # A rank's 16 tokens are as many as the longest document's, so a table is as long too.
    lengths = {"batch": (12, 12), "packed": (16, 4, 12)}
    job = {x: [torch.randint(config.vocab_size, (n + 1,)) for n in lengths[x]] for x in lengths}
    optimizer = {"lr": LR, "adam_eps": EPS, "weight_decay": 0.0, "clip_grad": 0.0}
    torch.save(job | {"optimizer": optimizer}, folder / "job.pt")
    return {kind: stepped(model, documents, folder / kind) for kind, documents in job.items()}


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        pytest.param(2, QUICK, id="cross-section"),
        pytest.param(2, OTHERS, id="others", marks=pytest.mark.slow),
        pytest.param(1, [f"{x}:one" for x in MODELS], id="one rank", marks=pytest.mark.slow),
    ],
)
def test_logits_and_one_step(ranks, cases, tmp_path):
    expected = {name: prepare(name, tmp_path / name) for name in MODELS}
    job = (ROOT / "tests/peers/bridge_job.py", tmp_path, cases)
    (done,) = torchrun(ranks, *job, python=python_of("mcore-bridge"))
    assert done.returncode == 0, done.stdout[-8000:]
    errors = {}
    for case in cases:
        name, layout = case.split(":")
        logits, weights = expected[name]["packed" if layout == "CP" else "batch"]
        found = [torch.load(tmp_path / name / f"{layout}-{rank}.pt") for rank in range(ranks)]
        last = [each for each in found if "logits" in each]
        assert len(torch.cat([each["places"] for each in last]).unique()) == len(logits)
        assert all(each["weights"].keys() == weights.keys() for each in found)
        errors[case] = (
            max((x["logits"] - logits[x["places"]]).abs().max().item() for x in last),
            max((x["weights"][k] - weights[k]).abs().max().item() for x in found for k in weights),
        )
    print(errors)
    assert {case: x for case, x in errors.items() if not max(x) < 2e-5} == {}
