"""Parameter counts of published models at full size, from nothing but config.json."""

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.planner.runs import plans

RUN = "--seq-length 64 --micro-batch-size 1 --bf16"
TP = "--tensor-model-parallel-size {} --sequence-parallel".format
PP, EP = "--pipeline-model-parallel-size", "--expert-model-parallel-size"
LLAMA_1B = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
MAMBA_130M = {
    "model_type": "mamba2",
    "num_hidden_layers": 24,
    "hidden_size": 768,
    "num_heads": 24,
    "n_groups": 1,
    "vocab_size": 50288,
}
GLM_355B = {
    "model_type": "glm4_moe",
    "num_hidden_layers": 92,
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_attention_heads": 96,
    "head_dim": 128,
    "n_routed_experts": 160,
    "first_k_dense_replace": 3,
    "attention_bias": True,
    "use_qk_norm": True,
}
# transformers' defaults are a published model's sizes. Each rank gets one expert.
RECENT = {"qwen3_next": 512, "qwen3_5_moe_text": 256, "gpt_oss": 128, "deepseek_v32": 256}
RECENT |= {"glm_moe_dsa": 256, "deepseek_v4": 256}


def on_meta(folder, entries):
    config = AutoConfig.for_model(**entries)
    config.save_pretrained(folder)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("entries", "ranks", "layout"),
    [
        pytest.param(MAMBA_130M, 4, "--context-parallel-size 2", id="mamba2"),
        pytest.param({"model_type": "mixtral"}, 16, f"{TP(2)} {EP} 8", id="mixtral"),
        pytest.param(
            {"model_type": "deepseek_v3"},
            256,
            f"{TP(2)} {EP} 128 --moe-grouped-gemm --moe-permute-fusion",
            id="deepseek-v3",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            GLM_355B,
            160,
            f"{TP(16)} {PP} 2 {EP} 80 --expert-tensor-parallel-size 1 --moe-grouped-gemm",
            id="glm-4.5",
            marks=pytest.mark.slow,
        ),
        pytest.param({"model_type": "qwen3_5_text"}, 4, TP(4), id="qwen3.5"),
        *(
            pytest.param(
                {"model_type": name}, count, f"{EP} {count}", id=name, marks=pytest.mark.slow
            )
            for name, count in RECENT.items()
        ),
    ],
)
def test_the_count_is_transformers(entries, ranks, layout, tmp_path):
    expected = on_meta(tmp_path, entries).num_parameters()
    (plan,) = plans((ranks, RUN, layout, "--hf-model", tmp_path))
    assert plan["parameters"]["total"] == plan["parameters"]["trainable"] == expected


def test_tied_embeddings_count_once_and_padding_and_adapters_are_told_apart(tmp_path):
    model = on_meta(tmp_path, LLAMA_1B)
    own = model.num_parameters()
    config = peft.LoraConfig(r=4, target_modules=["o_proj", "down_proj"])
    adapters, _ = peft.get_peft_model(model, config).get_nb_trainable_parameters()
    lora = "--lora-target-modules linear_proj linear_fc2 --lora-r 4"
    flags = f"{RUN} {TP(2)} {PP} 2 {lora} --make-vocab-size-divisible-by 1000 --hf-model"
    (plan,) = plans((4, flags, tmp_path))
    padding = (130_000 - 128_256) * 2048
    assert plan["parameters"] == {
        "total": own + padding + adapters,
        "trainable": adapters,
        "vocabulary_padding": padding,
        "multi_token_prediction": 0,
    }
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
