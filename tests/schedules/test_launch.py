"""Whole launches under DualPipeV: evaluation, checkpoints, tuning, dropout and refusals."""

import re

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from safetensors.torch import load_file

from mindspeed_adapter import cli
from mindspeed_adapter.errors import AdapterError
from tests.flags.conftest import validated  # noqa: F401
from tests.flags.test_pipeline import BLOCK, PP
from tests.npu import jobs
from tests.planner.runs import plans
from tests.schedules.test_parity import ADVANCE, DETACH, HIDDEN, V
from tests.support import llama
from tests.support.layouts import EP2, FULL, GROUPED, INTERLEAVED, OVERLAPS, PP2, SP2
from tests.support.ranks import RankFailed
from tests.support.training import LLAMA, TINY, losses, pretrain, words
from tests.tuning import test_dpo, test_training
from tests.tuning.data import alpaca_rows, chat_model, write

BUBBLE = "--recompute-in-bubble"
GROUP = "--microbatch-group-size-per-virtual-pipeline-stage"
BASE = f"""
    {TINY} {LLAMA} --num-layers 4 --mock-data --tokenizer-type NullTokenizer --vocab-size 100
    --micro-batch-size 1 --global-batch-size 6 --train-iters 4
"""
PREDICTING = f"""
    {BASE} --mtp-num-layers 1 --calculate-per-token-loss --eval-iters 1 --eval-interval 2
    --use-distributed-optimizer --save-interval 2
"""
SIZES = {"num_layers": 4, "hidden_size": 8, "num_attention_heads": 2}
SIZES |= {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32}
RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"


def figures(log):
    """Every loss of training and evaluation, and the gradients' norms."""
    return [float(x) for x in re.findall(r"(?:lm loss|mtp_1 loss|value|grad norm): (\S+)", log)]


def second_half(log):
    return figures(log[re.search(r"iteration +3/", log).start() :])


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one rank")
    return pretrain(1, PREDICTING, RESHARDABLE, "--save", folder), folder


@pytest.mark.releases
def test_a_launch_logs_what_one_rank_does_and_checkpoints_go_both_ways(one_rank, tmp_path):
    expected, theirs = one_rank
    log = pretrain(2, PREDICTING, PP2, V, RESHARDABLE, "--save", tmp_path)
    assert len(figures(log)) > 12 and figures(log) == pytest.approx(figures(expected), rel=2e-5)
    for layout, folder in ((INTERLEAVED, tmp_path), (f"{PP2} {V}", theirs)):
        log = pretrain(2, PREDICTING, layout, RESHARDABLE, "--ckpt-step 2 --load", folder)
        assert second_half(log) == pytest.approx(second_half(expected), rel=2e-5)


@pytest.mark.releases
@pytest.mark.parametrize(
    "layout",
    [f"{PP2} {V}", *(pytest.param(x, marks=pytest.mark.slow) for x in (PP2, INTERLEAVED))],
)
def test_several_optimizer_instances_reduce_once(layout):
    """A per-token loss sums the replicas' gradients, so a second reduction would double them."""
    flags = f"{BASE} --train-iters 3 --global-batch-size 8 --calculate-per-token-loss"
    found = figures(pretrain(4, flags, layout, OVERLAPS, "--num-distributed-optimizer-instances 2"))
    assert len(found) == 6 and found == pytest.approx(figures(pretrain(1, flags)), rel=2e-5)


@pytest.mark.parametrize(
    "layout",
    [f"{PP2} {V}", *(pytest.param(x, marks=pytest.mark.slow) for x in (PP2, INTERLEAVED))],
)
def test_saved_weight_gradients_are_whole_when_the_reduction_overlaps(layout, tmp_path):
    flags = f"{BASE} --train-iters 2 --global-batch-size 8 --save-wgrads-interval 2"
    for name, more in (("plain", ""), ("overlapped", OVERLAPS)):
        pretrain(4, flags, layout, more, "--save-interval 2 --save", tmp_path / name)
    plain, overlapped = (
        [torch.load(x) for x in sorted(tmp_path.glob(f"{name}/wgrads/*/*.pth"))]
        for name in ("plain", "overlapped")
    )
    assert len(plain) == 2
    torch.testing.assert_close(overlapped, plain)


def test_the_stages_need_not_send_one_shape(one_rank):
    layout = "--pipeline-model-parallel-size 3 --pipeline-model-parallel-layout Ett|ttm|L"
    log = pretrain(3, PREDICTING, layout, BLOCK, "1", ADVANCE)
    assert figures(log) == pytest.approx(figures(one_rank[0]), rel=2e-5)


@pytest.mark.parametrize("kind", [pytest.param("torch_dist", marks=pytest.mark.slow), "torch"])
def test_it_resumes_exactly_and_only_under_its_own_order(tmp_path, kind):
    flags = f"{PREDICTING} --ckpt-format {kind} --bf16 --hidden-dropout 0.1"
    whole = pretrain(2, flags, PP2, V, DETACH, "--save", tmp_path)
    again = pretrain(2, flags, PP2, V, DETACH, "--ckpt-step 2 --load", tmp_path)
    assert second_half(again) == second_half(whole)
    with pytest.raises(RankFailed, match=r"saved (with --schedules-method|at PP2 VPP2 DualPipeV)"):
        pretrain(2, flags, INTERLEAVED, "--load", tmp_path)


@pytest.mark.releases
@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        ("", "--ckpt-fully-parallel-load"),
        pytest.param("--bf16 --mtp-num-layers 1", "", marks=pytest.mark.slow),
        pytest.param(
            f"{OVERLAPS} {RESHARDABLE}", "--ckpt-fully-parallel-load", marks=pytest.mark.slow
        ),
    ],
    ids=["tied", "prediction", "distributed"],
)
def test_replicas_that_hold_the_embedding_twice_save_and_resume(tmp_path, saving, loading):
    tied = BASE.replace("--untie-embeddings-and-output-weights", "")
    flags = f"{tied} {PP2} {V} {saving} --save-interval 2"
    whole = pretrain(4, flags, "--save", tmp_path)
    again = pretrain(4, flags, loading, "--ckpt-step 2 --load", tmp_path)
    assert second_half(again) == second_half(whole)


@pytest.mark.parametrize(
    ("ranks", "common", "flags"),
    [
        (2, f"{INTERLEAVED} {BLOCK} 1", ADVANCE),
        pytest.param(2, INTERLEAVED, BUBBLE, marks=pytest.mark.slow),
        (4, f"{PP2} {V} {SP2} {FULL} --num-experts 4 --expert-tensor-parallel-size 1", HIDDEN),
    ],
)
def test_dropout_draws_the_same_masks(ranks, common, flags):
    dropping = f"{BASE} {common} --hidden-dropout 0.2 --attention-dropout 0.2 --train-iters 2"
    plain = flags.replace("--moe-fb-overlap", "") if flags == HIDDEN else ""
    found, expected = (losses(pretrain(ranks, dropping, each)) for each in (flags, plain))
    assert len(found) == 2 and found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, f"{jobs.DEEPSEEK} --num-layers 4 --mtp-num-layers 1 {V} {DETACH} {HIDDEN} {FULL}"),
        pytest.param(
            2, f"{jobs.LLAMA} --num-layers 4 {INTERLEAVED} {BUBBLE}", marks=pytest.mark.slow
        ),
    ],
    ids=["DualPipeV", "bubble"],
)
def test_the_lane_finds_no_unordered_access(ranks, layout, data_flags):
    batch = "--micro-batch-size 1 --global-batch-size 8 --bf16"
    flags = words(jobs.COMMON, data_flags, PP2, layout, batch)
    lane = jobs.assert_as_on_the_cpu(ranks, lambda _: flags, ["A2"])
    if V in layout:
        (plan,) = plans((ranks, flags))
        planned = [(len(x["ranks"]), x["buffer"]) for x in plan["stages"][0]["communicators"]]
        assert sorted(planned) == sorted(lane.cann[0].communicators)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("sft", f"{V} {DETACH} --no-pad-to-seq-lengths --pad-to-multiple-of 2"),
        pytest.param(
            "sft", f"{V} {DETACH} --pack --lora-target-modules all", marks=pytest.mark.slow
        ),
        pytest.param("dpo", V, marks=pytest.mark.slow),
        pytest.param("dpo", f"{BLOCK} 1 {ADVANCE}", marks=pytest.mark.slow),
    ],
)
def test_tuning_has_the_losses_of_1f1b(kind, layout, tmp_path):
    rows = test_dpo.rows() * 2 if kind == "dpo" else alpaca_rows()
    is_lora = "lora" in layout  # It refuses a chunk with no layer, which has nothing to train.
    model = chat_model(tmp_path, num_hidden_layers=4 if is_lora else 2)
    data = write(tmp_path / "rows.json", rows)
    run = f"{test_training.RUN} --stage {kind} {PP2} --micro-batch-size 1 --train-iters 3"
    run += "" if is_lora else " --num-layers 4 --noop-layers 1,3"
    flags = words(run, "--hf-model", model, "--data-path", data, "--output-prefix", tmp_path / "P")
    plain = re.sub(f"{V}|{DETACH}|{ADVANCE}", "", layout)
    found, expected = (losses(test_training.tune(2, flags, each)) for each in (layout, plain))
    assert len(set(found.values())) == 3 and found == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{V} --num-layers 4", "2 or more"),
        (f"{V} {PP2}", "a multiple of 4"),
        (f"{V} {INTERLEAVED} --num-layers 4", "Pass only one"),
        (f"{V} {PP2} --num-layers 4 --noop-layers 1,2", "would have no layer"),
        (f"{V} {PP} 2 --num-layers 4 --rollout-batch-size 2", "RL's trainer"),
        (f"{V} {PP2} --hybrid-layer-pattern MMMM --num-layers 4", "for GPT models"),
        (f"{V} {PP2} --num-layers 4 {DETACH} --no-gradient-accumulation-fusion", "accumulating"),
        (f"{V} {PP2} --num-layers 4 --distribute-saved-activations", "Megatron's own schedules"),
        (f"{INTERLEAVED} --num-layers 4 {BUBBLE} {GROUP} 1", "wait for each other"),
        (DETACH, "would have no effect"),
        (f"{PP2} {ADVANCE} {FULL}", "needs --recompute-num-layers"),
        (f"{INTERLEAVED} --num-layers 4 {BUBBLE} {BLOCK} 1", "chooses what to recompute"),
    ],
)
def test_what_cannot_work_is_refused(validated, flags, message):  # noqa: F811
    with pytest.raises(AdapterError, match=message):
        validated(flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompute_in_bubble": True}, "needs --num-layers-per-virtual-pipeline-stage"),
        ({"schedules_method": "dualpipev"}, "two stages a rank"),
        ({"moe_zero_memory_num_layers": 1}, "needs --moe-zero-memory"),
    ],
)
def test_a_config_is_checked_too(options, message):
    with pytest.raises(AdapterError, match=message):
        TransformerConfig(**SIZES, **options)


def test_only_the_launchers_feed_dualpipev():
    layout = {"schedules_method": "dualpipev", "pipeline_model_parallel_layout": "Et|t|t|tL"}
    with pytest.raises(AdapterError, match="only the adapter's launchers"):
        GPTModel(TransformerConfig(**SIZES, **layout), None, 8, 8)


def test_rank_files_export_in_the_models_order(tmp_path):
    model, saved, out = (tmp_path / name for name in ("model", "saved", "out"))
    llama.build().save_pretrained(model)
    flags = f"""
        {PP2} {V} --ckpt-format torch --mock-data --seq-length 8 --lr 0 --micro-batch-size 1
        --tokenizer-type NullTokenizer --vocab-size {llama.VOCAB - 1} --global-batch-size 2
        --train-iters 1 --eval-iters 0 --num-workers 0 --save-interval 1
    """
    pretrain(2, flags, "--hf-model", model, "--save", saved)
    assert cli.main(words("export-hf", saved, out)) == 0
    tensors = (load_file(each / "model.safetensors") for each in (out, model))
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.slow
def test_mxfp8_gradients_may_wait():
    flags = f"""
        {BASE} {PP2} --bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-reuse-quantized-weight
        --transformer-impl transformer_engine --seq-length 32 --max-position-embeddings 32
        --ffn-hidden-size 64 --num-experts 4 {EP2} {GROUPED} --moe-fb-overlap --train-iters 2
        --global-batch-size 12
    """
    found, expected = (figures(pretrain(4, flags, each)) for each in (f"{V} {DETACH}", ""))
    assert len(found) == 4 and found == pytest.approx(expected, rel=1e-3)
