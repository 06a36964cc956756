"""PyTorch's tiled operations against the same ones run whole."""

import torch
import torch.nn.functional as F
import torch_kit as kit
from shrunken import COLUMNS, ROWS, both_ways, shrunken
from torch_kit import reset  # noqa: F401 (the runner calls it)

from oversub._native import gpu

SHAPE = (ROWS, COLUMNS)
COUNT = ROWS * COLUMNS


def data():
    """Small whole numbers, whose sums are exact."""
    torch.manual_seed(0)
    return torch.randint(-2, 3, SHAPE, device="cuda", dtype=torch.float32)


def same(work, tolerance=0):
    for number, (whole, tiled) in both_ways(kit, data, work):
        if isinstance(whole, str):
            assert tiled == whole, f"{tiled}\n{whole}"
            continue
        assert (tiled.stride(), tiled.dtype) == (whole.stride(), whole.dtype), f"result {number}"
        close = torch.isclose(tiled, whole, tolerance, tolerance) if tolerance else tiled == whole
        assert close.all(), f"result {number}: {close.logical_not().count_nonzero()} differ"


def rows(count):
    return torch.randint(ROWS, (count,), generator=torch.Generator().manual_seed(0)).to("cuda")


def gradient(function, x):
    result = function(x.requires_grad_())
    return result.detach(), *torch.autograd.grad(result, x, torch.ones_like(result))


def case_elementwise():
    same(lambda x: (x.sin() * 0.1, x % 2, x + x[3], x[:, :1] * x[0], x.T.abs(), x.half() * 0.1))


def case_in_place_and_printing():
    same(lambda x: (str(x.pow_(2)), x.masked_fill_(x > 1, 5)))


def case_copies():
    same(lambda x: (x.T.contiguous(), x.cpu().T.to("cuda", torch.double), x[:, 1:].cpu()))


def case_arange():
    same(lambda _: tuple(torch.arange(*a, device="cuda") for a in [(COUNT,), (0.1, 2e7, 0.3)]))


def case_linspace():
    types = torch.float, torch.double, torch.int32
    same(lambda _: tuple(torch.linspace(-3, 700, COUNT, dtype=t, device="cuda") for t in types))


def case_random_fills():
    def work(x):
        torch.manual_seed(1)
        fills = torch.rand_like(x), torch.randn(COUNT + 1, device="cuda", dtype=torch.double)
        return *fills, x.T.clone().exponential_(), x[:, 1:].random_(9), torch.rand(5, device="cuda")

    same(work)


def case_random_fill_past_32_bits():
    def work(_):
        torch.manual_seed(1)
        return torch.rand(2**29 + 12345, device="cuda")[::97].clone(), torch.rand(5, device="cuda")

    same(work)


def case_sums():
    same(lambda x: (x.sum(), x.sum(0), x.T.sum(0), (x > 0).sum(1), x.count_nonzero()))


def case_extremes():
    same(lambda x: (x.max(), x.amin(0), x.argmax(), x.T.argmin(), *x.max(1), x.any(), x.all(0)))


def case_moments():
    same(lambda x: (x.mean(), x.var(), *torch.std_mean(x, 0), x.norm(), x.norm(1, dim=1)), 1e-4)


def case_cat():
    same(lambda x: (torch.cat([x, x[:5]]), torch.cat([x, x], 1), torch.cat([rows(3), rows(4)])))


def case_gathers():
    same(lambda x: (x[rows(5)], x[rows(ROWS)], x.index_select(1, rows(7)), F.embedding(rows(9), x)))


def case_products():
    same(lambda x: (x @ x.T, x @ x[0], F.linear(x, x[:9], x[0, :9]), x[0] @ x.T))


def case_views():
    same(
        lambda x: (*x[100].sort(), torch.fft.rfft(x[50:60]), x[:, 7].cumsum(0), x[9:19].softmax(1))
    )


def case_autograd():
    same(lambda x: gradient(lambda x: (x * x).relu().sum(0) + x.max(0).values, x))


def case_autograd_through_products_and_gathers():
    same(lambda x: gradient(lambda x: x @ x[rows(6)].T + F.embedding(rows(1), x)[:, :6], x))


def case_optimizers():
    def work(x):
        x.grad = x * 2
        for options in {"foreach": True}, {"fused": True}:
            torch.optim.AdamW([x], **options).step()
        return x

    same(work, 1e-6)


def case_small_models_still_train():
    same(lambda x: x + 1)
    layers = torch.nn.Conv1d(8, 64, 3), torch.nn.BatchNorm1d(64), torch.nn.Dropout()
    attention = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    model = torch.nn.Sequential(*layers, attention, torch.nn.LSTM(64, 8)).to("cuda")
    model(torch.randn(4, 8, 66, device="cuda"))[0].square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def case_refusal():
    same(lambda x: x + 1)
    x = data()
    refused = {
        "linalg_qr": lambda: torch.linalg.qr(x),
        "put": lambda: x.put_(rows(5), x[0, :5] + 1),
    }
    for name, work in refused.items():
        try:
            with shrunken():
                work()
        except torch.OutOfMemoryError as error:
            cure = "--host-budget" if gpu.maps_host() else "oversub doctor"
            assert name in str(error) and cure in str(error), error
        else:
            raise AssertionError(f"{name} was not refused")
    assert torch.equal(x, data())
