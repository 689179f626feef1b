"""A trainer that lends its device between rollouts trains as one that keeps it."""

import copy

import pytest
import torch

from examples.tiny_glm import glm
from mindspeed_adapter import platforms
from mindspeed_adapter.rl import options
from mindspeed_adapter.rl.objective import Trajectory
from mindspeed_adapter.rl.offload import Offloaded
from mindspeed_adapter.rl.trainer import Trainer
from tests.optim.launches import assert_same
from tests.optim.test_placed import OFFLOAD
from tests.support import npu
from tests.support.ranks import run_ranks
from tests.support.rl import rl_flags
from tests.support.training import words

SAMPLES = [Trajectory([1, 5 + n, 7, 2, 9 + n, 3][: 6 - n % 3], 3, None, n - 3.5) for n in range(8)]
OPTIMIZERS = ["", "--fp32", "--reuse-fp32-param", "--swap-optimizer", f"--fp32 {OFFLOAD}"]
OPTIMIZERS += [f"{OFFLOAD} --optimizer-offload-fraction 0.5 --use-kl-loss --kl-loss-coef 1"]


def train(flags, lends):
    """The final weights, and the bytes held: while training, and while the device is lent."""
    from megatron.training.training import destroy_global_state

    trainer, held = Trainer(options.parse(flags)), None
    (model,), runtime = trainer.model, platforms.current().runtime

    def size():
        if platforms.current().name != "cpu":
            return runtime.memory_allocated()
        tensors = [*model.parameters(), *(x.main_grad for x in model.parameters())]
        return sum(x.untyped_storage().nbytes() for x in tensors)

    for _ in range(3):
        if lends:
            before, offloaded = size(), Offloaded(trainer.model, trainer.optimizer)
            held = (before, size())
            offloaded.restore()
        trainer.train(copy.deepcopy(SAMPLES))
    weights = [x.detach().to("cpu", copy=True) for x in model.parameters()]
    destroy_global_state()
    return weights, held


def compare(common, optimizers):
    for flags in optimizers:
        lent, (before, after) = train(words(common, flags), lends=True)
        assert_same(lent, train(words(common, flags), lends=False)[0])
        count = sum(x.numel() for x in lent)
        print(f"{flags}: {before} bytes, then {after}, for {count} parameters")
        assert before - after >= 6 * count  # Weights and gradients, at the least.
        if not flags and torch.distributed.get_backend() != "gloo":
            assert before - after >= 18 * count


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    model = glm(tmp_path_factory.mktemp("offload") / "model")
    return rl_flags(model, 1, "--colocate --npu-deterministic")


def test_every_optimizer_comes_back(flags):
    print(run_ranks(1, compare, flags, OPTIMIZERS).log)


@pytest.mark.ci
def test_an_npu_is_emptied(flags):
    npu.run_on_npu(1, compare, flags, OPTIMIZERS[:1], may_be_slow=True)
