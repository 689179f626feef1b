"""The layers that Megatron's spec functions for Transformer Engine build."""

import pytest

from mindspeed_adapter.patching import wrap
from tests.checkpoints.jobs import DISTRIBUTED, Trainer, assert_same_weights
from tests.support import llama, parity
from tests.support.layouts import CHEAP, CP2, EP2, OVERLAP, SP2
from tests.test_parity import FAMILIES, LAYOUTS

EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-layer-freq [0,1] --moe-grouped-gemm"
LORA = (
    "--lora-r 2 --lora-alpha 4 --lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2"
)
ALL_LAYOUTS = LAYOUTS | {"CoC": (2, f"{SP2} --use-ascend-coc {CHEAP}")}


def use_te_layout():
    """On each rank: a launch builds what a framework would."""

    @wrap("megatron.training.arguments:validate_args", reason="A launch takes the local layers.")
    def keep_upstreams_default(original, args, *more, **kwargs):
        result = original(args, *more, **kwargs)
        args.transformer_impl = "transformer_engine"
        return result

    @wrap("megatron.training.training:setup_model_and_optimizer", reason="A probe.")
    def require_its_names(original, *args, **kwargs):
        result = original(*args, **kwargs)
        names = [name for chunk in result[0] for name, _ in chunk.named_parameters()]
        assert any(".layer_norm_weight" in name for name in names)
        assert not any(".local_experts." in name for name in names)
        return result


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("llama", "SP-full-cheap", marks=pytest.mark.releases),
        ("llama", "CoC"),
        ("qwen3-moe", "EP-overlap"),
        pytest.param("deepseek", "EP-SP-selective", marks=pytest.mark.releases),
        ("dense MLA", "TP-cheap"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("llama", "selective"),
                ("llama", "TP4"),
                ("llama", "DP-cheap"),
                ("llama, tied", "VPP"),
                ("qwen3-moe", "EP-ETP-overlap"),
                ("deepseek", "ETP"),
            ]
        ),
    ],
)
def test_it_trains_as_transformers_does(name, layout):
    parity.assert_parity(FAMILIES[name].reference(), *ALL_LAYOUTS[layout], prepare=use_te_layout)


def test_it_does_so_under_context_parallelism():
    parity.assert_parity(llama.reference(length=24), 2, CP2, CHEAP, prepare=use_te_layout)


@pytest.fixture(scope="module")
def train(data_flags):
    return Trainer(data_flags)


def test_lora_trains_as_on_the_local_layers(train, tmp_path):
    train(1, EXPERTS, "--save-interval 9 --save", tmp_path)
    flags = (
        "--finetune --load",
        tmp_path,
        EXPERTS,
        LORA,
        SP2,
        EP2,
        OVERLAP,
        "--expert-tensor-parallel-size 1",
        CHEAP,
    )
    ours, local = train(2, *flags, prepare=use_te_layout), train(2, *flags)
    assert ours.losses == pytest.approx(local.losses, abs=1e-5)
    for found, wanted in zip(ours.weights, local.weights, strict=True):
        assert found.keys() == wanted.keys()
        assert all(x.any() for (name, _), x in found.items() if "lora_B" in name)
        assert max((found[key] - wanted[key]).abs().max() for key in found) < 1e-4


@pytest.mark.parametrize("kind", ["torch_dist", pytest.param("torch", marks=pytest.mark.ci)])
def test_it_resumes_and_its_weights_open_in_the_local_layers(train, kind, tmp_path):
    flags = (EXPERTS, EP2, DISTRIBUTED, "--ckpt-format", kind)
    whole = train(2, *flags, "--save-interval 2 --save", tmp_path, prepare=use_te_layout)
    resumed = train(2, *flags, "--ckpt-step 2 --load", tmp_path, prepare=use_te_layout)
    assert list(resumed.losses) == [3, 4]
    assert_same_weights(resumed, whole)
    frozen = "--finetune --lr 0 --train-iters 1 --load"
    back = tmp_path.with_name(f"{tmp_path.name}-local")
    assert_same_weights(train(2, *flags, frozen, tmp_path, "--save-interval 9 --save", back), whole)
    assert_same_weights(train(2, *flags, frozen, back, prepare=use_te_layout), whole)
