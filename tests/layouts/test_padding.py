"""Padding changes nothing, whether of samples or of the vocabulary. Nor does the micro-batch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.gpt_dataset import GPTDataset

from mindspeed_adapter.layers import router_statistics
from mindspeed_adapter.parallel.vocab_loss import cross_entropy, hide_padding, linear_cross_entropy
from tests.layouts.compare import assert_same
from tests.layouts.table import BALANCING, BASE, BIAS, MLA, MOE, WHOLE_EXPERTS
from tests.support.layouts import CP2, EP2, FULL, INTERLEAVED, PP2
from tests.support.training import words
from tests.tuning.conftest import alpaca, model  # noqa: F401

ROUTED = f"{MOE} {MLA} {BIAS} --moe-router-bias-update-rate 0.05 --moe-z-loss-coeff 0.1"
SEQUENCES = f"{BALANCING} seq_aux_loss --moe-aux-loss-coeff 0.3"
BOTH = f"{BALANCING} seq_aux_loss aux_loss --moe-aux-loss-coeff 0.3 0.2"
TIGHT = "--no-pad-to-seq-lengths --pad-to-multiple-of 1"
SLOW = pytest.mark.slow


@pytest.fixture
def tuning(model, alpaca, tmp_path):  # noqa: F811
    sizes = "--stage sft --split 80,20,0 --seq-length 96 --max-position-embeddings 96"
    data = ["--data-path", alpaca, "--output-prefix", tmp_path / "P"]
    return words(BASE, sizes, data, "--tokenizer-type PretrainedFromHF --tokenizer-model", model)


@pytest.mark.parametrize(
    ("flags", "layouts"),
    [
        pytest.param(
            f"{BOTH} --mtp-num-layers 1",
            [(4, f"{TIGHT} {WHOLE_EXPERTS} {PP2}")],
            marks=pytest.mark.releases,
        ),
        pytest.param(f"{BOTH} --mtp-num-layers 2", [(1, TIGHT), (4, f"{CP2} {EP2}")], marks=SLOW),
        pytest.param(
            f"{BOTH} --no-calculate-per-token-loss --num-layers 4",
            [(4, f"{TIGHT} {WHOLE_EXPERTS} {CP2}"), (4, f"{INTERLEAVED} {FULL}")],
            marks=SLOW,
        ),
        pytest.param(
            f"{BOTH} --neat-pack --seq-length 192 --max-position-embeddings 192",
            [(4, f"{TIGHT} {WHOLE_EXPERTS} {CP2}")],
            marks=SLOW,
        ),
        pytest.param(
            "--moe-expert-capacity-factor 0.7 --micro-batch-size 1",
            [(2, f"{TIGHT} {CP2}")],
            marks=SLOW,
        ),
        pytest.param(
            f"""{SEQUENCES} --moe-router-num-groups 2 --moe-router-group-topk 1
            --moe-device-level-aux-loss-coeff 0.5 --moe-comm-aux-loss-coeff 0.7""",
            [(4, f"{TIGHT} {WHOLE_EXPERTS} {CP2}")],
            marks=SLOW,
        ),
    ],
    ids=["stages", "prediction", "by micro-batch", "packs", "capacity", "groups"],
)
def test_routers_see_no_padding(tuning, flags, layouts):
    # Megatron's logs of MTP's loss are means of its micro-batches' or shards' means.
    assert_same(words(tuning, ROUTED, flags), layouts, logs="^(?!mtp)")


def test_tuning_takes_the_mean_over_a_steps_tokens(tuning):
    layouts = [(2, "--micro-batch-size 4")]
    assert_same(words(tuning, ROUTED, SEQUENCES, "--micro-batch-size 1"), layouts, logs="lm|norm")


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 4), st.booleans())
def test_auxiliary_losses_are_those_of_the_real_tokens(lengths, more, by_token):
    torch.manual_seed(0)
    logits = torch.randn(max(lengths) + more, len(lengths), 4)
    real, found = torch.arange(len(logits))[:, None] < torch.tensor(lengths), {}
    by_group = dict.fromkeys(router_statistics.GROUP_LOSSES.values(), 0.0)
    router = SimpleNamespace(
        config=SimpleNamespace(moe_z_loss_coeff=1.0, **by_group),
        **{"training": True, "topk": 2, "tp_cp_group": None, "calculate_per_token_loss": by_token},
        get_aux_loss_coeff=lambda kind: 1.0,
        attach_and_log_load_balancing_loss=lambda x, w, loss, name, _: found.update(
            {name: loss / w}
        ),
    )

    def routed(x):
        return x.softmax(-1), F.one_hot(x.topk(2).indices, 4).sum(-2).float()

    def balance(x):
        scores, chosen = routed(x)
        return 4 / 2 * (scores.mean(0) * chosen.mean(0)).sum()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router_statistics, "summed", lambda x, group: x)  # There is one rank.
        masked = [(x * real[..., None]).flatten(0, 1) for x in routed(logits)]
        router_statistics._balancing_losses(router, real, None, *masked)
        router_statistics._z_loss(router, real, logits.flatten(0, 1))
    each = torch.stack([balance(logits[:n, b]) for b, n in enumerate(lengths)])
    weights = torch.tensor(lengths if by_token else [1] * len(lengths))
    wanted = {
        "load_balancing_loss": balance(logits[real]),
        "seq_load_balancing_loss": (each * weights).sum() / weights.sum(),
        "z_loss": logits[real].logsumexp(1).square().mean(),
    }
    torch.testing.assert_close(found, wanted)


@given(st.integers(1, 9), st.integers(0, 9), st.sampled_from([None, 2.0]), st.booleans())
def test_rows_that_pad_the_vocabulary_take_no_probability(tokens, more, cap, is_frozen):
    torch.manual_seed(0)
    hidden, labels = torch.randn(5, 3, requires_grad=True), torch.randint(tokens, (5,))
    weight = torch.randn(tokens + more, 3, requires_grad=not is_frozen)

    def with_gradients(losses):
        return losses, torch.autograd.grad(losses.sum(), [hidden, weight][: 2 - is_frozen])

    def logits(rows):
        return torch.tanh(hidden @ rows.T / cap) * cap if cap else hidden @ rows.T

    wanted = with_gradients(F.cross_entropy(logits(weight[:tokens]), labels, reduction="none"))
    whole = cross_entropy(hide_padding(logits(weight), tokens, None), labels)
    torch.testing.assert_close(with_gradients(whole), wanted)
    chunked = linear_cross_entropy(hidden, weight, labels, 2, None, cap, tokens)
    torch.testing.assert_close(with_gradients(chunked), wanted)


@pytest.mark.releases
def test_a_pad_token_in_the_text_is_read_and_masks_only_its_own_label():
    texts = [[5, 9, 6, 9, 7], [5, 6, 7, 8, 4]]
    dataset = object.__new__(GPTDataset)
    off = "reset_position_ids reset_attention_mask eod_mask_loss create_attention_mask"
    dataset.config = SimpleNamespace(
        **dict.fromkeys([*off.split(), "inter_document_masking"], False),
        add_extra_token_to_sequence=True,
        tokenizer=SimpleNamespace(eod=1),
    )
    dataset._pad_token_id = 9
    dataset.masks_and_position_ids_are_cacheable = True
    dataset.masks_and_position_ids_are_cached = False
    dataset._query_document_sample_shuffle_indices = lambda n: (
        torch.tensor(texts[n]).numpy(),
        0,
        [5],
    )
    first, second = dataset[0], dataset[1]
    assert (first["tokens"].tolist(), first["loss_mask"].tolist()) == ([5, 9, 6, 9], [0, 1, 0, 1])
    assert second["loss_mask"].all()
