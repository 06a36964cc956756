"""Ordinary work in PyTorch, in tiles against whole. Each function of `torch_work` is a case too."""

import torch
import torch.nn.functional as F
import torch_kit as kit
import torch_work
from shrunken import both_ways, shrunken
from torch_kit import reset  # noqa: F401 (the runner calls it)

SIDE = 8192  # 256 MiB of float32
# Of the largest value. Weights' gradients are sums of millions of terms.
TOLERANCES = {torch.bfloat16: 3e-2, torch.half: 4e-3}
TOLERANCE = 1e-3

torch.backends.cudnn.allow_tf32 = False


def data():
    torch.manual_seed(0)
    return torch.randn(SIDE, SIDE, device="cuda")


def same(work, exact):
    faults = []
    for number, (whole, tiled) in both_ways(kit, data, work):
        forms = [(x.dtype, x.shape, layout(x)) for x in (whole, tiled)]
        if forms[0] != forms[1]:
            faults.append(f"result {number} is {forms[1]}, not {forms[0]}")
        elif not torch.equal(whole, tiled):
            error, scale = (tiled - whole).abs().max().item(), whole.abs().max().item()
            if exact or not error <= TOLERANCES.get(whole.dtype, TOLERANCE) * scale:
                faults.append(f"result {number} is off by {error}, in values of up to {scale}")
    assert not faults, faults


def layout(x):
    return [stride for stride, length in zip(x.stride(), x.shape, strict=True) if length > 1]


def __getattr__(name):
    work = getattr(torch_work, name.removeprefix("case_"))
    return lambda: same(work, exact=name.startswith("case_exact"))


def case_dropout():
    def work(x):
        torch.manual_seed(1)
        dropped = [F.dropout(y, 0.3) for y in (x.T, x.bfloat16(), x.half())]
        return *dropped, *torch_work.with_gradients(F.dropout, x), torch.rand(5, device="cuda")

    same(work, exact=True)


def case_refusals_leave_the_data_and_the_gpu():
    same(lambda x: x + 1, exact=True)
    x = data()
    heads = x.view(-1, 4, 256, 64)
    refused = {
        "attention": lambda: F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1),
        "native_dropout": lambda: F.dropout(x.view(torch.double)),
        "linalg_qr": lambda: torch.linalg.qr(x),
        "linalg_matrix_exp": lambda: torch.linalg.matrix_exp(x),
    }
    for name, work in refused.items():
        try:
            with shrunken():
                work()
        except torch.OutOfMemoryError as error:
            assert name in str(error), error
        else:
            raise AssertionError(f"{name} was not refused")
    assert torch.equal(x, data())
