"""A Llama as MindSpeed-LLM lays it out on Megatron 0.12, written without the product's code."""

import json
from argparse import Namespace

import torch

from tests.hf.models import tensors


def save_rank_files(source, folder, tp, pp, **arguments):
    config, published = json.loads((source / "config.json").read_text()), tensors(source)
    groups, per_stage = config["num_key_value_heads"], config["num_hidden_layers"] // pp
    older = {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": config["num_attention_heads"],
        "group_query_attention": True,
        "num_query_groups": groups,
        "max_position_embeddings": config["max_position_embeddings"],
        "normalization": "RMSNorm",
        "norm_epsilon": config["rms_norm_eps"],
        "swiglu": True,
        "add_bias_linear": False,
        "use_rotary_position_embeddings": True,
        "rotary_base": 50,
        "untie_embeddings_and_output_weights": "lm_head.weight" in published,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
    }
    args = Namespace(**{name: x for name, x in (older | arguments).items() if x is not None})

    def layer_part(layer, rank):
        def take(name):
            return published[f"model.layers.{layer}.{name}.weight"]

        qkv = torch.cat([take(f"self_attn.{x}_proj").unflatten(0, (groups, -1)) for x in "qkv"], 1)
        gate, up = (take(f"mlp.{x}_proj").chunk(tp)[rank] for x in ("gate", "up"))
        return {
            "self_attention.linear_qkv.layer_norm_weight": take("input_layernorm"),
            "self_attention.linear_qkv.weight": qkv.flatten(0, 1).chunk(tp)[rank],
            "self_attention.linear_proj.weight": take("self_attn.o_proj").chunk(tp, 1)[rank],
            "pre_mlp_layernorm.weight": take("post_attention_layernorm"),
            "mlp.linear_fc1.weight": torch.cat((gate, up)),
            "mlp.linear_fc2.weight": take("mlp.down_proj").chunk(tp, 1)[rank],
        }

    embedding = published["model.embed_tokens.weight"]
    for stage in range(pp):
        for rank in range(tp):
            model = {
                f"decoder.layers.{local}.{name}": tensor
                for local in range(per_stage)
                for name, tensor in layer_part(stage * per_stage + local, rank).items()
            }
            if stage == 0:
                model["embedding.word_embeddings.weight"] = embedding.chunk(tp)[rank]
            if stage == pp - 1:
                model["decoder.final_layernorm.weight"] = published["model.norm.weight"]
                head = published.get("lm_head.weight", embedding)
                model["output_layer.weight"] = head.chunk(tp)[rank]
            model = {name: tensor.clone() for name, tensor in model.items()}
            model["decoder.layers.0.mlp.linear_fc1._extra_state"] = None
            path = folder / f"iter_0000001/mp_rank_{rank:02d}_{stage:03d}/model_optim_rng.pt"
            path.parent.mkdir(parents=True)
            state = {"args": args, "checkpoint_version": 3.0, "iteration": 1, "model": model}
            torch.save(state, path, pickle_protocol=4)
    (folder / "latest_checkpointed_iteration.txt").write_text("1")
    return folder
