"""Quantisation is torchao's, and each product quantises along the axis that it sums."""

import sys
from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from ci.wheels import unpacked
from mindspeed_adapter.diagnostics import case
from mindspeed_adapter.diagnostics import mxfp8 as selftest
from mindspeed_adapter.ops import mxfp8
from mindspeed_adapter.ops.deferred import deferring
from mindspeed_adapter.ops.grouped_matmul import GroupedMatmul, Groups
from mindspeed_adapter.ops.linear import linear
from mindspeed_adapter.ops.mxfp8 import E4M3, E5M2, Recipe
from mindspeed_adapter.platforms.devices import default_device
from tests.mxfp8.formula import assert_rounded_once, products, restored
from tests.support.npu import calls, run_on_npu
from tests.support.ranks import run_ranks

RECIPES = (Recipe(), Recipe(E5M2), Recipe(wgrad=False))
KERNELS = {
    "npu_dynamic_mx_quant",
    "npu_grouped_dynamic_mx_quant",
    "npu_quant_matmul",
    "npu_add_quant_matmul_",
}


def hard_inputs():
    """Every bf16 and fp16 value among its neighbours and among strangers, and any fp32 bits."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    for dtype in (torch.bfloat16, torch.float16):
        for order in (bits, bits[torch.randperm(2**16, generator=generator)]):
            yield order.view(dtype).view(-1, 64)
        # Beside one largest value, the others meet every step, every tie, and the subnormals.
        small = bits.view(dtype)[bits.view(dtype).abs() < 512]
        yield torch.stack((small, torch.full_like(small, 256)), 1)
    yield torch.randint(-(2**31), 2**31, (512, 96), generator=generator).int().view(torch.float32)
    yield torch.randn(512, 77, generator=generator) * 2.0 ** torch.arange(-140, 116, 0.5)[:, None]
    yield torch.tensor([[0.0, -0.0], [torch.inf, 1], [-torch.inf, 1e38], [torch.nan, 1]])


def compare_with_torchao(site):
    sys.path.insert(0, str(site))
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    for x, dtype in product(hard_inputs(), (E4M3, E5M2)):
        # torchao takes neither fp16 nor a part of a block.
        given = F.pad(x.float() if x.dtype == torch.float16 else x, (0, -x.shape[1] % 32))
        their_scales, theirs = to_mx(given, dtype, 32, ScaleCalculationMode.FLOOR)
        values, scales = mxfp8.quantize(x, dtype)
        for found, wanted in ((values.flatten(1), theirs), (scales[..., 0], their_scales)):
            torch.testing.assert_close(found, wanted.float(), rtol=0, atol=0, equal_nan=True)
            is_same = found.to(wanted.dtype).view(torch.uint8) == wanted.view(torch.uint8)
            assert (is_same | found.isnan()).all()  # The sign of zero too.


def test_quantisation_is_torchaos_bit_for_bit():
    """It stays out of the environment, where transformers would import it in every process."""
    run_ranks(1, compare_with_torchao, unpacked("0.18.0", "torchao"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_inputs_dtype_holds_what_fp8_stands_for(dtype):
    x = (torch.randn(36, 70) * 2.0 ** torch.arange(-23, 13)[:, None]).to(dtype)
    for fp8 in (E4M3, E5M2):
        assert torch.equal(mxfp8.rounded(x, -1, fp8).double(), restored(x, fp8))
        assert torch.equal(mxfp8.rounded(x, 0, fp8).double(), restored(x.T, fp8).T)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_reaches_the_loss_scaler(bad):
    x = torch.tensor([[1, bad]], dtype=torch.float16)
    assert not any(mxfp8.rounded(x, -1, fp8).isfinite().all() for fp8 in (E4M3, E5M2))


def draw(*shape, dtype):
    """Rows and columns differ in size, so that blocks along another axis give other values."""
    sizes = 2.0 ** (torch.randint(-3, 3, (shape[0], 1)) + torch.randint(-3, 3, shape[1:]))
    return (torch.randn(shape) * sizes / 8).to(dtype).to(default_device())


def check_products(sizes, dtype, recipe, total, widths=(72, 40)):
    """`sizes` are the groups', or the rows of a linear layer. `total` is the main gradient's."""
    is_grouped, rows = isinstance(sizes, list), sizes if isinstance(sizes, list) else [sizes]
    x, grad = (draw(sum(rows), width, dtype=dtype) for width in widths)
    weights = [draw(*widths[::-1], dtype=dtype).requires_grad_() for _ in rows]
    for weight in weights if total else ():
        weight.main_grad = torch.zeros_like(weight, dtype=total)
        weight.accumulation_kernel = "auto"
    x.requires_grad_()
    with deferring(weights if total else ()) as waiting:
        for _ in range(2):  # Doubling rounds nothing, and shows that the second is added.
            if is_grouped:
                out = GroupedMatmul(weights, Groups(rows, torch.tensor(rows).to(x.device)), recipe)(
                    x
                )
            else:
                out = linear(x[:, None], weights[0], recipe)[:, 0]
            out.backward(grad)
    assert not total or not any(weight.main_grad.cpu().any() for weight in weights)
    for work in waiting:
        work()
    groups = zip(*(each.split(rows) for each in (x, grad, out, x.grad)), weights, strict=True)
    for own, own_grad, own_out, grad_x, weight in groups:
        wanted, what = products(own, weight, own_grad, recipe), (sizes, dtype, recipe, total)
        assert_rounded_once(own_out, wanted[0], dtype, what)
        assert_rounded_once(grad_x, 2 * wanted[1], dtype, what)
        found = weight.main_grad if total else weight.grad
        assert_rounded_once(found, 2 * wanted[2], total or dtype, what)


def check_every_product(dtypes):
    torch.manual_seed(0)
    for sizes, recipe, total in product((75, [70, 0, 1, 37]), RECIPES, (None, torch.float32)):
        check_products(sizes, dtypes[0], recipe, total)
    for dtype, sizes, total in product(dtypes, (0, 1, [0, 0], [33]), (None, torch.float32)):
        check_products(sizes, dtype, Recipe(), total, widths=(5, 130))
    for sizes in (75, [40, 3]):
        check_products(sizes, dtypes[0], Recipe(), dtypes[0])
    return set(calls)


def test_products_match_the_formula():
    check_every_product((torch.bfloat16, torch.float32))


@pytest.mark.parametrize("chip", ["A5", "A2"])
def test_products_match_the_formula_on_the_lane(chip):
    outcome = run_on_npu(1, check_every_product, (torch.bfloat16, torch.float32), chip=chip)
    assert outcome.results[0] & KERNELS == (KERNELS if chip == "A5" else set())
    need = "fp16 or bf16" if chip == "A5" else "an Ascend 950"
    assert f"MXFP8 runs its fallback: the NPU kernel needs {need}" in outcome.log


def selftest_results():
    return {
        (x["check"], x["dtype"]): x["result"] for c in selftest.cases(32) for x in case.check(c)
    }


def selftest_with_scales_rounded_up():
    from tests.support.npu.kernels.mxfp8 import EMAX

    right = selftest_results()
    with mock.patch.dict(EMAX, {E4M3: 7}):
        return right, selftest_results()


def test_selftest_finds_a_device_with_another_rule_for_scales():
    ((right, wrong),) = run_on_npu(1, selftest_with_scales_rounded_up, chip="A5").results
    assert set(right.values()) == {"ok"} and len(right) == 6
    assert {result for (_, dtype), result in wrong.items() if dtype == "float16"} == {"MISMATCH"}
