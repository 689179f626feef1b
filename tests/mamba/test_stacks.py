"""Stacks built from Python: hybrids and packs under context parallelism, and what travels."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import mpu, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.storage import StorageTracker
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.specs.llama_spec import layer_spec
from tests.context.traffic import Traffic
from tests.support.ranks import run_ranks

VOCAB = 40
# With slices of 6 tokens: ends inside a chunk, just before a slice's end, on it, and just after.
ENDS = [0, 3, 5, 12, 13, 24]
CASES = {
    "hybrid": ("M*-M", {}, 2, 24, None),
    "hybrid, packed": ("M*-M", {}, 1, 24, ENDS),
    "slices shorter than the halo": (None, {"mamba_d_conv": 6}, 2, 8, None),
    "no halo": (None, {"mamba_d_conv": 1}, 1, 8, None),
}


def start():
    dist.init_process_group("nccl")
    mpu.initialize_model_parallel(context_parallel_size=dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def build(pattern=None, **options):
    settings = {
        "num_layers": len(pattern or "MM"),
        "hidden_size": 16,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "normalization": "RMSNorm",
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "mamba_num_groups": 1,
        "mamba_head_dim": 8,
        "mamba_state_dim": 4,
        "mamba_chunk_size": 4,
        "context_parallel_size": dist.get_world_size(),
    }
    config = TransformerConfig(**settings | options)
    model = HybridModel(
        config, hybrid_stack_spec, VOCAB, 64, pattern, position_embedding_type="rope"
    )
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, -2 if "A_log" in name else float("norm" in name), 0.3)
    return model


def text(batch, length):
    return torch.randint(VOCAB, (batch, length), generator=torch.Generator().manual_seed(0))


def losses(model, tokens, ends=None):
    """Of this rank's slice."""
    params = None
    if ends is not None:
        offsets = torch.tensor(ends, dtype=torch.int32)
        longest = int(offsets.diff().max())
        params = PackedSeqParams(
            "thd", offsets, offsets, max_seqlen_q=longest, max_seqlen_kv=longest
        )
    own = tokens.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    return model(own, None, None, labels=(own + 1) % VOCAB, packed_seq_params=params)


def run_cases():
    """One rank alone takes a pack's documents one at a time."""
    start()
    found = {}
    for name, (pattern, options, batch, length, ends) in CASES.items():
        model, tokens = build(pattern, **options), text(batch, length)
        if ends and dist.get_world_size() == 1:
            loss = torch.cat([losses(model, x) for x in tokens.tensor_split(ends[1:-1], 1)], 1)
        else:
            loss = losses(model, tokens, ends)
        loss.square().sum().backward()
        found[name] = (loss.detach(), {n: p.grad for n, p in model.named_parameters()})
    if dist.get_world_size() > 1:
        model, tokens = build(), text(1, 24)
        changed = torch.cat((tokens[:, :5], (tokens[:, 5:13] + 1) % VOCAB, tokens[:, 13:]), 1)
        found["leak"] = losses(model, tokens, ENDS) != losses(model, changed, ENDS)
        found["traffic"] = [traffic(model, length) for length in (24, 240)]
    return found


class Order(TorchDispatchMode):
    """The collectives' starts and waits, and the operators that only the local work calls."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "c10d":
            self.events.append("start")
        elif name in ("bmm", "addcmul_") and self.events[-1:] == ["start"]:
            self.events.append("work")
        return func(*args, **(kwargs or {}))


def traffic(model, length):
    from mindspeed_adapter.parallel.state_passing import _Flight
    from mindspeed_adapter.patching.swap import swapped

    finish, order = _Flight.finish, Order()

    def noted(self, ticket):
        order.events.append("wait")
        return finish(self, ticket)

    with swapped(_Flight, finish=noted), Traffic() as sent, order:
        losses(model, text(2, length)).sum().backward()
    return sent.sent, order.events


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(4, run_cases).results


@pytest.fixture(scope="module")
def alone():
    return run_ranks(1, run_cases).results[0]


@pytest.mark.parametrize("case", CASES)
def test_four_ranks_match_one(ranks, alone, case):
    loss, gradients = alone[case]
    torch.testing.assert_close(torch.cat([r[case][0] for r in ranks], 1), loss, atol=1e-5, rtol=0)
    for name, wanted in gradients.items():
        found = sum(rank[case][1][name] for rank in ranks)
        assert (found - wanted).abs().max() <= 2e-5 * wanted.abs().max(), name


def test_changing_documents_leaves_every_bit_of_the_others(ranks):
    differs = torch.cat([rank["leak"] for rank in ranks], 1)[0]
    assert differs.nonzero().flatten().tolist() == list(range(5, 13))


def test_only_halos_and_states_travel_and_work_hides_them(ranks):
    halo, state = 3 * 2 * (32 + 2 * 4), 2 * 4 * (8 * 4 + 1)
    for sent, events in (each for rank in ranks for each in rank["traffic"]):
        assert sent == 2 * 2 * 3 * (halo + state) * 4  # Layers, directions, peers, and bytes.
        assert events == ["start", "work", "wait"] * 8


def check_options():
    start()

    def kept(**options):
        model = build(**options)
        with StorageTracker() as tracker:
            loss = losses(model, text(1, 64))
        assert loss.requires_grad
        return tracker.live

    kept(), kept(mamba_chunk_size=32)  # These make the constants that later calls share.
    plain = kept()
    assert plain - kept(recompute_norm=True) == 2 * 64 * 16 * 4
    selective = {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}
    assert kept(**selective) == kept(recompute_norm=True)
    assert plain - kept(recompute_activation_function=True) == 2 * 64 * 32 * 4
    assert plain - kept(loss_chunk_size=8) > 64 * VOCAB * 4 / 2
    assert kept(mamba_chunk_size=32) < plain  # It keeps a state for each chunk.

    with pytest.raises(AdapterError, match="gave the model no documents"):
        losses(build(reset_attention_mask=True), text(1, 8))
    with pytest.raises(AdapterError, match="batch 1"):
        losses(build(), text(2, 8), [0, 8])
    with pytest.raises(AdapterError, match="keep no cache"):
        build().decoder.layers[0].mixer(torch.ones(1, 1, 16), inference_context=object())
    with pytest.raises(AdapterError, match="has G"):
        build("MG")


def check_halves(interleaved):
    start()
    options = {"gated_linear_unit": True, "activation_func": F.silu}
    options["rotary_interleaved"] = interleaved
    halves, config = build("*-", **options), build("M", **options).config
    whole = GPTModel(config, layer_spec, VOCAB, 64, position_embedding_type="rope")
    weights = {
        name.replace("layers.1", "layers.0").replace("final_norm", "final_layernorm"): x
        for name, x in halves.state_dict().items()
    }
    whole.load_state_dict(weights)
    torch.testing.assert_close(losses(halves, text(2, 9)), losses(whole, text(2, 9)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_attention_and_mlp_layers_are_the_halves_of_a_transformer_layer(interleaved):
    run_ranks(1, check_halves, interleaved)


def test_options_take_effect_and_misuse_is_named():
    run_ranks(1, check_options)
