"""When PyTorch's operators pass through Python. The tensors are the CPU's; the pager is real."""

import contextlib
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support.cuda import CudaError, MiB
from support.model_pager import ModelPager
from support.paging import start

from oversub._native import gpu, interception

torch = pytest.importorskip("torch")
F = torch.nn.functional

from support.cpu_tiler import CpuTiler  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from oversub.frameworks.torch import cache, compiled, dispatch, entry_points, tiling  # noqa: E402
from oversub.frameworks.torch.purity import Pure, purity_of  # noqa: E402

NONE, PRODUCTS, ALL = set(), {"mm"}, {"mm", "neg"}


class Program:
    def __init__(self, cuda):
        self.cuda = cuda
        self.tiler = CpuTiler(ModelPager(capacity=1024 * 1024, device=256 * 1024))
        self._entered = threading.local()
        redispatch = dispatch._Redispatch

        def counted(operator, *rest):
            vars(self._entered).setdefault("names", set()).add(operator.family)
            return redispatch(operator, *rest)

        dispatch._Redispatch = counted
        self.empty_cache = torch.cuda.empty_cache = mock.Mock()
        start(device="32M", host_room=768 * MiB, kernels_of=cuda)
        gpu.allow_oversized(True)
        tiling.attach(self.tiler)
        self.x = torch.ones(2, 2)
        self.small = cuda.alloc(2 * MiB)

    def intercepted(self, namespace=torch):
        self._entered.names = set()
        assert namespace.neg(namespace.mm(self.x, self.x)).tolist() == [[-2, -2]] * 2
        return self._entered.names & ALL

    def allocate_too_much(self):
        return self.cuda.alloc(gpu.operand_capacity() + 256 * MiB)

    def launch(self, address):
        self.cuda.launch("fill", address, 1, 0, grid=1)

    def assert_gpu_works(self):
        self.cuda.fill(self.small, 2 * MiB, 7)
        assert self.cuda.mismatches(self.small, 2 * MiB, 7) == 0


class Before(torch.utils._python_dispatch.TorchDispatchMode):
    """Stands in for what CUDA kernels would do, before each operator."""

    def __init__(self, action):
        super().__init__()
        self._action = action

    def __torch_dispatch__(self, operator, types, args, kwargs):
        self._action()
        return operator(*args, **kwargs)


def test_interception_follows_the_data_both_ways(cuda):
    program = Program(cuda)
    for _ in range(2):
        assert program.intercepted() == NONE
        crowd = cuda.alloc(40 * MiB)
        assert program.intercepted() == PRODUCTS
        huge = program.allocate_too_much()
        assert program.intercepted() == program.intercepted(torch.ops.aten) == ALL
        cuda.free(huge)
        assert program.intercepted() == PRODUCTS
        cuda.free(crowd)
        program.intercepted(torch.ops.aten)  # The first kernel that is entered notices.
        assert program.intercepted(torch.ops.aten) == NONE


def test_a_tiled_product_has_all_operators_only_while_it_runs(cuda):
    program, matrix = Program(cuda), torch.ones(250, 250)
    cuda.alloc(40 * MiB)
    tiler = program.tiler
    tiler.on = tiler.pager.is_crowded = True
    with mock.patch.object(tiler, "launch", wraps=tiler.launch) as launch:
        product = matrix @ matrix
    names = [call.args[0].name for call in launch.call_args_list]
    assert names.count("aten::mm") > 1 and "aten::copy_" in names
    assert program.intercepted() == PRODUCTS and (product == 250).all()


def test_a_call_that_relies_on_interception_keeps_it_on(cuda):
    program = Program(cuda)

    def on_another_thread():
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: (program.intercepted(), interception.is_needed())).result()

    def check():
        assert on_another_thread() == (ALL, False) and program.intercepted() == ALL
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        interception.call_held(check)
    assert program.intercepted(torch.ops.aten) == NONE

    def backward():
        seen, weight = [], torch.ones(1, requires_grad=True)
        weight.register_hook(lambda _: seen.append(on_another_thread()))
        weight.sum().backward()
        return seen

    assert backward() == [(NONE, False)]
    cuda.alloc(gpu.operand_capacity() // 2)
    assert backward() == [(ALL, True)] and program.intercepted() == PRODUCTS

    def backend(graph, _):
        run = compiled.compile_with_fallback(program.tiler, graph, lambda: None)
        graph.forward = lambda x: [on_another_thread()[0] == ALL and x]
        return run

    assert torch.compile(lambda x: x + 1, backend=backend)(large := torch.ones(2**20)) is large


def test_threads_dispatch_while_the_state_changes(cuda):
    program, done = Program(cuda), threading.Event()
    sys.setswitchinterval(1e-4)

    def dispatch_until_done(namespace):
        seen = set()
        while not done.is_set():
            seen.add(frozenset(program.intercepted(namespace)))
        return seen

    def hold_until_done():
        while not done.wait(1e-3):
            assert interception.call_held(program.intercepted) == ALL

    with ThreadPoolExecutor(4) as pool:
        threads = [pool.submit(dispatch_until_done, each) for each in (torch, torch.ops.aten)]
        holder = pool.submit(hold_until_done)
        try:
            for _ in range(40):
                huge = program.allocate_too_much()
                assert program.intercepted() == ALL
                cuda.free(huge)
                done.wait(0.01)
        finally:
            done.set()
    holder.result()
    assert all(len(thread.result()) > 1 for thread in threads)
    assert program.intercepted() == NONE


def test_a_cache_that_alone_exceeds_memory_is_emptied(cuda):
    program = Program(cuda)
    huge = program.allocate_too_much()

    def work():
        for _ in range(cache._PATIENCE):
            program.x.neg()

    in_use = gpu.BlockInUse(*gpu.allocation_of(huge))
    work()
    assert not program.empty_cache.called
    del in_use
    work()  # Emptying does not help, so it waits twice as long.
    work()
    assert program.empty_cache.call_count == 1
    program.empty_cache.side_effect = lambda: cuda.free(huge)
    work()
    assert program.empty_cache.call_count == 2 and program.intercepted() == NONE


@pytest.mark.parametrize("crossing_pass", [0, 1], ids=["forward", "recomputation"])
def test_a_checkpointed_call_that_passes_the_budgets_is_not_repeated(cuda, crossing_pass):
    program, passes = Program(cuda), itertools.count()

    def layer(x):
        crosses = next(passes) == crossing_pass
        with Before(lambda: crosses and cuda.free(program.allocate_too_much())):
            x = x.sin()
        return x.cos().sin()

    x = torch.tensor([0.3, 1.1], requires_grad=True)
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, *torch.autograd.grad(x.sin().cos().sin().sum(), x))


@pytest.mark.parametrize("while_registering", [False, True])
def test_a_fork_does_not_inherit_another_threads_interception(cuda, while_registering):
    program, inside, forked = Program(cuda), threading.Event(), threading.Event()
    parent, add = os.getpid(), dispatch.Interceptor._add

    def wait():
        inside.set()
        assert os.getpid() != parent or forked.wait(30)

    if while_registering:
        dispatch.Interceptor._add = lambda *args: (wait(), add(*args))
    with ThreadPoolExecutor() as pool:
        holding = pool.submit(interception.call_held_for_all_threads, wait)
        assert inside.wait(30)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(
                (program.intercepted(), interception.call_held(program.intercepted)) != (NONE, ALL)
            )
        forked.set()
    holding.result()
    assert os.waitpid(child, 0)[1] == 0


def test_only_pytorchs_own_functions_are_watched():
    assert object.__new__ not in list(entry_points._entry_points())


def test_every_way_into_pytorch_is_watched(cuda):
    known = {torch.add: 1, torch.Tensor.add: 2}
    program = Program(cuda)
    assert known[torch.add] == 1 and known[torch.Tensor.add] == 2

    def allocate():
        try:
            cuda.free(program.allocate_too_much())
        except CudaError:
            refusals.append(work)
            raise

    x = torch.ones(3, 3)
    names = {"x": x, "weight": torch.nn.Parameter(x.clone()), "rows": torch.tensor([0])}
    for work in (
        *("x * 2", "2 * x", "x @ x", "x.sin()", "x.sum(dim=0)", "x.mul(*[2])", "x[rows]"),
        *("weight[rows]", "torch.zeros(3)", "torch.cat([x, x], dim=1)", "F.gelu(x)"),
        *("torch.fft.fft(x)", "exec('x[rows] = 1') or x"),
    ):
        refusals, expected = [], eval(work, globals(), names)
        with Before(allocate):
            actual = eval(work, globals(), names)
        assert torch.equal(actual, expected) and work in refusals, work
    with pytest.raises(TypeError, match="deleting"):
        del x[0]


def test_only_a_call_without_effects_is_refused_memory_after_a_launch(cuda):
    program = Program(cuda)

    def launch_and_allocate():
        program.launch(program.small)
        with contextlib.suppress(CudaError):
            granted.append(cuda.free(program.allocate_too_much()))

    names = {"attend": F.scaled_dot_product_attention, "q": torch.ones(1, 2, 2), "x": torch.eye(3)}
    for work, is_refused in {
        "attend(q, q, q)": True,
        "attend(q, q, q, None, 0.0)": True,
        "attend(q, q, q, None, 0.5)": False,
        "attend(q, q, q, dropout_p=0.5)": False,
        "torch.linalg.inv(x)": True,
        "torch.linalg.inv(x, out=None)": True,
        "torch.linalg.inv(x, out=x)": False,
        "x.cov()": True,
        "x.mul_(1)": False,
    }.items():
        granted = []
        with Before(launch_and_allocate):
            eval(work, globals(), names)
        assert bool(granted) != is_refused, work


@pytest.mark.parametrize(
    ("purity", "names"),
    [
        (Pure.WITHOUT_OUT, "__matmul__ __getitem__ __add__ sort cuda to half einsum layer_norm"),
        (Pure.NEVER, "add_ __iadd__ __setitem__ _foreach_add_ batch_norm instance_norm dropout"),
        (Pure.NEVER, "lstm multinomial rrelu _cummax_helper fused_moving_avg_obs_fake_quant"),
    ],
)
def test_purity_is_read_from_the_schemas(purity, names):
    for name in names.split():
        assert purity_of(mock.Mock(__name__=name)) == purity, name


def test_a_large_call_that_cannot_be_repeated_is_intercepted_from_its_start(cuda):
    program = Program(cuda)
    names = {"attend": F.scaled_dot_product_attention, "small": torch.eye(3), "x": torch.eye(200)}
    names |= {"q": torch.ones(1, 200, 2), "short": torch.ones(1, 20, 2)}

    def is_held(work):
        seen = []
        with Before(lambda: seen.append(interception.is_needed())):
            eval(work, globals(), names)
        return seen[0]

    assert is_held("attend(q, q, q, dropout_p=0.5)")
    assert is_held("attend(query=q, key=q, value=q, dropout_p=0.5)")
    assert not is_held("attend(q, q, q)") and not is_held("attend(q, short, short, None, 0.5)")
    assert not is_held("torch.linalg.inv(x, out=x)")
    cuda.alloc(gpu.operand_capacity() // 4)
    assert is_held("torch.linalg.inv(x, out=x)") and is_held("x.mul_(1)")
    assert not is_held("torch.linalg.inv(x)") and not is_held("small.mul_(1)")
    assert program.intercepted() == PRODUCTS


def test_a_launch_that_is_too_large_raises_and_gpu_work_goes_on(cuda):
    from torch._inductor.output_code import CompiledFxGraph

    CompiledFxGraph.__call__ = lambda _, inputs: inputs[0]()
    program = Program(cuda)

    def ignore_the_errors():
        program.launch(program.small)
        huge = program.allocate_too_much()
        for address in huge, program.small:
            with pytest.raises(CudaError):
                program.launch(address)
        cuda.free(huge)

    with pytest.raises(torch.OutOfMemoryError, match="oversub: mul_ "), Before(ignore_the_errors):
        program.x.mul_(1)
    program.assert_gpu_works()

    graph = object.__new__(CompiledFxGraph)
    assert graph([lambda: 5]) == 5
    for generated in ignore_the_errors, lambda: program.launch(program.allocate_too_much()):
        with pytest.raises(torch.OutOfMemoryError, match=r"torch\.compile.*--host-budget"):
            graph([generated])
        program.assert_gpu_works()
