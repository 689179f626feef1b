"""Bad flags end every rank before any work, with a message that names the cause."""

import argparse
import re

import pytest
from megatron.core.transformer import TransformerConfig
from megatron.training.arguments import add_megatron_arguments

from mindspeed_adapter import refused
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import all_flags
from mindspeed_adapter.patches.releases.v0_21 import RENAMED
from tests.support.layouts import TP2
from tests.support.ranks import RankFailed, run_ranks
from tests.support.training import LLAMA, TINY, pretrain, try_each, words

CAUSES = {
    "--use-flash-atn": "unrecognized arguments: --use-flash-atn. Did you mean --use-flash-attn?",
    "--spec no.such.module layer_spec": "--spec no.such.module layer_spec: the module does not",
    "--spec mindspeed_adapter.specs.llama_spec layerspec": "the module has no layerspec",
    "--spec mindspeed_adapter.models.llama transformer_layer": "is not a spec",
    "--spec local": "it takes a module and a name",
    "--data-path nowhere/text": "The data file nowhere/text.bin does not exist",
    "--data-path {corpus}/text": "Pass {corpus}/text_text_document",
    "--data-path {corpus}/text_text_document.bin": "must be a prefix",
    "--tokenizer-model nowhere.model": "nowhere.model is not a file",
    "--tensor-model-parallel-size 3": "needs a multiple of 3 ranks, but the world size is 2",
    "--tensor-model-parallel-size 0": "must be at least 1",
    "--pipeline-model-parallel-size 2 --num-layers 3": "--num-layers 3 is not a multiple of",
    f"{TP2} --num-attention-heads 1": "--num-attention-heads 1 is not a multiple of",
    f"{TP2} --sequence-parallel --seq-length 15": "Use 14 or 16",
    "--group-query-attention --num-query-groups 3": "not a multiple of --num-query-groups 3",
    "--global-batch-size 6": "--micro-batch-size 2 x 2 data-parallel ranks",
    "--overlap-param-gather": "Megatron refuses the flags: --overlap-param-gather ",
    "--fp16 --bf16": "assert not args.bf16",
    "--fp8-format e4m3 --use-sharp": "2 problems:\n- --use-sharp is not supported here",
    "--logits-load-dir teacher": "belongs to Megatron-LM's own pretrain_gpt.py",
    "--low-freq-factor 2": "--low-freq-factor would have no effect",
    "--use-rope-scaling --low-freq-factor 4": "must be above --low-freq-factor",
    "--use-rope-scaling --rope-scaling-factor 0": "must be above 0",
    "--use-rope-scaling --position-embedding-type none": "needs --position-embedding-type rope",
    "--log-interval 0": "--log-interval is 0. It must be at least 1",
    "--train-iters -1": "The run has no step",
    "--checkpoint-activations": "use --recompute-granularity",
    "--adlr-autoresume": "Megatron ended the launch",
    "--load nowhere --use-checkpoint-args --exit-on-missing-checkpoint": "no checkpoint in nowhere",
    "--moe-tp-extend-ep": "would have no effect. Add --num-experts",
    "--yaml-cfg run.yaml": "--yaml-cfg is not supported",
    "--tensor-parallel-num-weight-shards 2": "is above the TP size",
    "--apply-residual-connection-post-layernorm": "Megatron parses it, and ignores it",
    "--loss-chunk-size 0": "must be a number of tokens",
    "--loss-chunk-size 8 --no-use-fused-cross-entropy": "needs the fused loss",
    "--window-size 4,4": "needs --no-use-flash-attn",
    "--reset-attention-mask --no-use-flash-attn --pipeline-model-parallel-size 2 "
    "--num-virtual-stages-per-pipeline-rank 2": "would be lost on the middle pipeline stages",
}


@pytest.fixture(scope="module")
def outcomes(corpus, data_flags):
    variations = [[word.format(corpus=corpus) for word in flags.split()] for flags in CAUSES]
    ranks = run_ranks(2, try_each, words(TINY, LLAMA, data_flags), variations).results
    return dict(zip(CAUSES, zip(*ranks, strict=True), strict=True))


@pytest.mark.parametrize("flags", CAUSES)
def test_every_rank_names_the_cause(outcomes, corpus, flags):
    for status, message in outcomes[flags]:
        assert status in (1, 2)
        assert CAUSES[flags].format(corpus=corpus) in message
        assert "Traceback" not in message and len(message.splitlines()) < 6


def test_a_training_split_with_no_document(data_flags):
    with pytest.raises(RankFailed, match="leaves no document"):
        pretrain(1, TINY, data_flags, "--split 1,9999,0")


def test_an_id_past_the_vocabulary(data_flags):
    with pytest.raises(RankFailed, match="the vocabulary has 64 rows"):
        pretrain(2, TINY, data_flags, TP2, "--padded-vocab-size 64")


def test_python_callers_are_refused_too():
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    with pytest.raises(AdapterError, match="--fp8-format"):
        TransformerConfig(**sizes, fp8="e4m3")
    with pytest.raises(AdapterError, match="'spiral' is unknown"):
        TransformerConfig(**sizes, rope_scaling_type="spiral")


def test_every_documented_flag_exists_and_every_refusal_watches_its_flag():
    parser = add_megatron_arguments(argparse.ArgumentParser())
    actions = parser._option_string_actions
    assert {flag.name.split()[0] for flag in all_flags()} <= actions.keys()
    tables = ("OF_MINDSPEED", "EVERYWHERE", "WITHOUT_TE", "OFF_CUDA", "IN_LAUNCHERS", "IN_RL")
    usual = parser.parse_args([])
    for name in tables:
        for each in (x for _, row in refused.rows(getattr(refused, name)) for x in row):
            assert actions[each.flag].dest in (
                each.dest,
                RENAMED.get(each.dest),
            ) and not each.applies(usual)
    assert re.search(r"--recompute-norm\s+Drop", parser.format_help())
