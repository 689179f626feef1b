"""Where context parallelism and packing meet MLA, and scripts of users' own."""

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import get_batch_on_this_cp_rank

from mindspeed_adapter.patching import wrap
from tests.context import models
from tests.context.cases import MLA
from tests.context.models import Case, Task
from tests.support.ranks import run_ranks

TEXT = torch.arange(25)[None]


def losses_of(model, **options):
    batch = {"tokens": TEXT[:, :-1], "labels": TEXT[:, 1:]}
    batch = (
        get_batch_on_this_cp_rank(batch, False, model.cp_group)
        if model.cp_group.size() > 1
        else batch
    )
    return model(batch["tokens"], None, None, labels=batch["labels"], **options).detach()


def total_loss(cp):
    options = {"rotary_scaling_factor": 4, "init_method_std": 0.2}
    return losses_of(models.build(Case(Task(MLA), cp, options=options))).sum()


def whole_and_shared():
    return total_loss(1), total_loss(3)


def test_yarn_builds_at_a_size_that_does_not_divide_its_original_length():
    whole, shares = zip(*run_ranks(3, whole_and_shared).results, strict=True)
    torch.testing.assert_close(sum(shares), whole[0])


def contiguity_of_gathered_tensors():
    seen = []

    @wrap("torch:distributed.all_gather_into_tensor", reason="A probe.")
    def record(original, output_tensor, input_tensor, *args, **kwargs):
        seen.append(input_tensor.is_contiguous())
        return original(output_tensor, input_tensor, *args, **kwargs)

    losses_of(models.build(Case(Task(MLA), tp=2, options={"qk_layernorm": False})))
    return seen


def test_mla_gathers_only_contiguous_tensors_as_hccl_demands():
    for seen in run_ranks(2, contiguity_of_gathered_tensors).results:
        assert len(seen) > 4 and all(seen)


def with_a_reused_buffer():
    model = models.build(Case(Task(), options={"init_method_std": 0.2}))

    def packed(offsets):
        pack = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=23, max_seqlen_kv=23)
        return losses_of(model, packed_seq_params=pack)

    offsets = torch.tensor([0, 5, 24], dtype=torch.int32)
    first = packed(offsets)
    offsets.numpy()[1] = 12  # Like a broadcast, this leaves the tensor's version alone.
    return first, packed(offsets), packed(offsets.clone())


def test_offsets_are_read_again_from_a_reused_buffer():
    first, reused, fresh = run_ranks(1, with_a_reused_buffer).results[0]
    assert reused.equal(fresh) and not reused.equal(first)
