"""A run can always be continued, and no launch destroys one."""

import re
import shutil
import zipfile

import numpy
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from mindspeed_adapter.checkpoints.folder import TRACKER
from mindspeed_adapter.checkpoints.locate import read_index
from mindspeed_adapter.patching import wrap
from tests.checkpoints.jobs import DISTRIBUTED, DROPOUT, assert_same_weights, entries, tracker
from tests.hf.models import command
from tests.support.layouts import EP2, INTERLEAVED, PP2, TP2
from tests.support.ranks import run_ranks
from tests.support.training import try_each, words

SLOW, RELEASES = pytest.mark.slow, pytest.mark.releases


@pytest.fixture(scope="module")
def saved(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "ckpt"
    return folder, train(1, "--save-interval 2 --save", folder)


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "ckpt")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_launch_overwrites_a_run_that_it_does_not_continue(train, run, tmp_path):
    before = contents(run)
    launches = ["", f"--load {tmp_path}/typo", f"--load {run} --finetune"]
    common = words(train.flags, "--save-interval 1 --save", run)
    for _, message in run_ranks(1, try_each, common, list(map(words, launches))).results[0]:
        assert f"--save {run} holds an earlier run, up to iter_0000004" in message
    assert contents(run) == before
    (run / TRACKER).unlink()
    assert f"{run} holds iter_0000004, and no" in train.error(1, common, "--load", run)
    assert f"no checkpoint in {tmp_path}/typo" in train.error(1, "--load", tmp_path / "typo")


def test_going_back_keeps_the_steps_that_it_replaces(train, run):
    before = (run / "iter_0000004/.metadata").read_bytes()
    train(1, "--ckpt-step 2 --save-interval 1 --save-retain-interval 5 --load", run, "--save", run)
    (kept,) = run.glob("replaced_iter_0000004_*")
    assert (kept / ".metadata").read_bytes() == before and tracker(run) == "4"


def rates(job):
    return [float(x) for x in re.findall(r"learning rate: (\S+)", job.log)]


@RELEASES
@pytest.mark.parametrize("flags", ["--bf16", f"{DISTRIBUTED} --decoupled-lr 0.5"])
def test_a_resume_takes_a_new_rate(train, tmp_path, flags):
    train(1, flags, "--exit-interval 2 --save-interval 2 --save", tmp_path)
    flags = words(flags, "--lr 0.002 --load", tmp_path)
    assert rates(train(1, flags, "--override-opt_param-scheduler")) == [0.002] * 2


def test_a_new_rate_is_taken_only_when_asked_and_a_typed_beta_always(train, saved):
    flags = words("--lr 0.002 --ckpt-step 2 --load", saved[0])
    assert "pass --override-opt_param-scheduler" in train.error(1, flags)
    flags.append("--use-checkpoint-opt_param-scheduler")
    assert_same_weights(train(1, flags), saved[1])
    assert train(1, flags, "--adam-beta1 0.1").losses[4] != saved[1].losses[4]


OVERFLOWING = "--fp16 --initial-loss-scale 16777216 --hysteresis 1 --train-iters 12"
PADDED_BUCKETS = f"{DISTRIBUTED} --ddp-pad-buckets-for-high-nccl-busbw"
RESUMED = [
    pytest.param(
        2, f"{PADDED_BUCKETS} --overlap-grad-reduce --ddp-bucket-size 9000", marks=RELEASES
    ),
    (2, f"{DROPOUT} --iterations-to-skip 2 4 --ckpt-format torch"),
    pytest.param(
        4,
        f"{DISTRIBUTED} --overlap-grad-reduce --ddp-bucket-size 64 --global-batch-size 8 "
        "--ddp-pad-buckets-for-high-nccl-busbw",
        marks=SLOW,
    ),
    pytest.param(4, f"--iterations-to-skip 1 2 {TP2} {INTERLEAVED} --num-layers 4", marks=SLOW),
    pytest.param(1, OVERFLOWING, marks=SLOW),
    pytest.param(1, f"{OVERFLOWING} --ckpt-format torch", marks=SLOW),
    pytest.param(2, f"{OVERFLOWING} {DISTRIBUTED} --num-experts 2 {EP2}", marks=SLOW),
    pytest.param(2, f"{OVERFLOWING} {DISTRIBUTED} --ckpt-format torch", marks=SLOW),
    (1, "--optimizer sgd --iterations-to-skip 1 2"),
    pytest.param(2, f"--dataloader-type cyclic {DROPOUT}", marks=SLOW),
]


@pytest.mark.parametrize(("ranks", "flags"), RESUMED)
def test_it_saves_at_any_step_and_resumes_to_the_same_weights(train, tmp_path, ranks, flags):
    whole = train(ranks, flags, "--save-interval 2 --save", tmp_path)
    assert entries(tmp_path)[:2] == ["iter_0000002", "iter_0000004"]
    resumed = train(ranks, flags, "--ckpt-step 2 --load", tmp_path)
    assert resumed.losses == {step: x for step, x in whole.losses.items() if step > 2} != {}
    assert_same_weights(resumed, whole)


def test_a_skipped_step_reads_past_its_samples(train):
    plain, skipping = train(1, "--lr 0"), train(1, "--lr 0 --iterations-to-skip 2")
    assert skipping.losses == plain.losses | {2: 0}  # As Megatron logs a step that overflows.


@pytest.mark.parametrize("layout", [PP2, pytest.param(f"{PP2} --ckpt-format torch", marks=SLOW)])
def test_tied_embeddings_with_prediction_on_the_last_stage(data_flags, train, tmp_path, layout):
    tied = type(train)(data_flags)
    tied.flags.remove("--untie-embeddings-and-output-weights")
    whole = tied(2, layout, "--mtp-num-layers 1 --save-interval 2 --save", tmp_path)
    assert_same_weights(tied(2, layout, "--ckpt-step 2 --load", tmp_path), whole)


@RELEASES
def test_upcycling_keeps_the_dense_loss_and_resumes(train, saved, tmp_path):
    source = words("--lr 0 --pretrained-checkpoint", saved[0])
    flags = words(source, "--num-experts 4 --moe-use-upcycling --moe-grouped-gemm", EP2)
    flags += words("--save-interval 2 --load", tmp_path, "--save", tmp_path)
    found = train(2, flags, "--exit-interval 2").losses | (rest := train(2, flags).losses)
    assert list(rest) == [3, 4] and found == pytest.approx(train(1, source).losses, abs=1e-5)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("form", ["torch_dist", "torch"])
def test_one_flipped_bit_is_found(train, run, tmp_path, capsys, form):
    if form == "torch":
        train(1, "--ckpt-format torch --save-interval 4 --save", run := tmp_path / "torch")
        (path,) = run.glob("iter_*/*/model_optim_rng.pt")
        largest = max(
            zipfile.ZipFile(path).infolist(), key=lambda x: x.file_size * ("data/" in x.filename)
        )
        flip(path, largest.header_offset + 1000)
    else:
        parts = read_index(run / "iter_0000004").storage_data.items()
        part = next(x for key, x in parts if key.fqn == "output_layer.weight")
        flip(path := run / "iter_0000004" / part.relative_path, part.offset + part.length // 2)
    assert f"{path} is damaged" in train.error(2, "--train-iters 6 --finetune --load", run)
    assert command("export-hf", run, tmp_path / "out") == 1
    assert f"{path} is damaged" in capsys.readouterr().err


def diverge():
    @wrap("mindspeed_adapter.optim.adam:FusedAdam.update", reason="A fault.")
    def update(original, self, group, params):
        original(self, group, params)
        if group["step"] == 3 and torch.distributed.get_rank() == 1:
            params[0].data.fill_(torch.nan)


def test_a_diverged_run_keeps_its_last_good_checkpoint(train, tmp_path):
    flags = "--no-check-for-nan-in-loss-and-grad --save-interval 1 --save-retain-interval 100"
    message = train.error(2, flags, "--async-save --save", tmp_path, prepare=diverge)
    assert "NaN or infinite at iteration 3" in message
    assert tracker(tmp_path) == "2" and (tmp_path / "iter_0000002/.metadata").exists()


def validation(job):
    return [float(x) for x in re.findall(r"validation\S* loss at .*lm loss value: (\S+)", job.log)]


def test_evaluation_needs_no_length_of_training(data_flags, train, saved):
    endless = type(train)(data_flags)
    while "--train-iters" in endless.flags:
        del endless.flags[(at := endless.flags.index("--train-iters")) : at + 2]
    assert validation(endless(1, "--skip-train --eval-iters 1 --load", saved[0]))[0] > 1


def write(prefix, count):
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for document in torch.randint(3, 200, (count, 16), generator=torch.Generator().manual_seed(0)):
        builder.add_document(document, [16])
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.fixture
def bare(train, data_flags):
    """With no data yet."""
    return type(train)(data_flags[:4])


def test_full_validation_counts_each_sample_once(bare, tmp_path):
    paths = [write(tmp_path / name, count) for name, count in (("a", 4), ("b", 6))]
    flags = words("--full-validation --multiple-validation-sets --lr 0 --train-iters 1")
    flags += words("--train-data-path", paths[1], "--valid-data-path", *paths)
    alone = validation(bare(1, flags))
    assert len(alone) == 2 and validation(bare(4, flags, PP2)) == pytest.approx(alone, abs=1e-5)


def test_data_that_is_prepared_again_is_read_as_it_now_is(bare, tmp_path):
    flags = words("--split 100,0,0 --train-iters 1 --data-path", write(tmp_path / "a", 10))
    first = bare(1, flags, "--data-cache-path", tmp_path / "kept").losses
    write(tmp_path / "a", 500)
    assert (
        bare(1, flags, "--data-cache-path", tmp_path / "kept").losses
        == bare(1, flags).losses
        != first
    )

    (cached,) = tmp_path.glob("a/cache/*/*shuffle_index.npy")
    cached.write_bytes(cached.read_bytes()[:-8])
    assert f"{cached} is truncated" in bare.error(1, flags)
    cached.write_bytes(numpy.arange(500).dumps())  # A pickle.
    assert f"{cached} is truncated or damaged" in bare.error(1, flags)


def test_damaged_data_and_other_faults_are_named_at_launch(bare, tmp_path):
    causes = {
        "--mock-data --multiple-validation-sets": "needs --full-validation",
        "--mock-data --full-validation --num-virtual-stages-per-pipeline-rank 2": "virtual stages",
        f"--mock-data --optimizer sgd {DISTRIBUTED}": "cannot store SGD",
        "--mock-data --moe-use-upcycling": "needs a dense checkpoint",
        "--mock-data --non-persistent-ckpt-type local --load x": "pass --trust-remote-code",
    }
    for number, (end, size) in enumerate([("bin", -4), ("idx", -4), ("idx", 5)]):
        path = write(tmp_path / str(number), 10).with_suffix(f".{end}")
        path.write_bytes(path.read_bytes()[:size])
        causes[f"--split 1,0,0 --no-mmap-bin-files --data-path {path.with_suffix('')}"] = str(path)
    outcomes = run_ranks(1, try_each, bare.flags, list(map(words, causes))).results[0]
    for cause, (_, message) in zip(causes.values(), outcomes, strict=True):
        assert cause in message
