"""The breakdown against NVML, and the lines in out-of-memory errors."""

import textwrap

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

PAGING = ("--device-budget", "1G", "--host-budget", "4G", "--memory", "paged")
NO_DISK = ("--device-budget", "256M", "--host-budget", "3G", "--spill-budget", "0")
MODES = pytest.mark.parametrize("flags", [PAGING, ("--observe",)], ids=["paging", "observing"])

HELPERS = """
import re, sys
import oversub, pynvml

MIB = 2**20

def line(back=0):
    return f"program0.py:{sys._getframe(1).f_lineno - back}"

def parts_checked_against_nvml():
    stats = oversub.stats()
    print(stats)
    gpu = stats.breakdown[0]
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    print("NVML lists", [(each.pid, each.usedGpuMemory) for each in listed])
    parts = {part.name: part for part in gpu.parts}
    own = gpu.used - parts["other processes"].size
    assert gpu.source == "nvidia-smi" and own in [each.usedGpuMemory for each in listed]
    for each in stats.breakdown:
        assert sum(part.size for part in each.parts) == each.used
    # What others allocate meanwhile upsets the estimates, and may leave the context unexplained.
    assert abs(gpu.parts[-1].size) <= (48 if len(listed) == 1 else 1024) * MIB
    assert abs(stats.breakdown[-1].parts[-1].size) <= 16 * MIB, "much of the host is unexplained"
    return parts

def holder_at(where):
    return next(each for each in oversub.stats().holders if each.where.split()[0] == where)

def would_fit(error):
    number, unit = re.search(r"Up to ([\\d.]+) (\\w)iB would fit", str(error)).groups()
    return int(float(number) * {"M": MIB, "G": 1024 * MIB}[unit])
"""


@pytest.fixture
def check(start_program):
    def run(source, flags):
        process = start_program(HELPERS + textwrap.dedent(source), *flags)
        stdout, stderr = process.communicate(timeout=75)
        print(stdout, stderr)
        assert process.returncode == 0
        return stderr

    return run


@MODES
@pytest.mark.alone
def test_cupys_memory_adds_up(check, flags):
    check(
        """
        import cupy as cp

        def launch(name, body):
            source = 'extern "C" __global__ void %s(int* x) { %s }' % (name, body)
            cp.RawKernel(source, name)((1,), (1,), (words,))

        cp.cuda.runtime.deviceSetLimit(cp.cuda.runtime.cudaLimitMallocHeapSize, 128 * MIB)
        words = cp.zeros(4, "i")
        kept, at_kept = cp.ones(200 * MIB, "u1"), line()
        cp.ones(100 * MIB, "u1")
        launch("prints", 'printf("%d", x[0]);')
        launch("mallocs", "void* p = malloc(x[0] + 8); x[1] = (size_t)p; free(p);")
        launch("deep", "volatile int a[1024]; for (int i = 0; i < 1024; ++i) a[i] = i;"
                       "x[1] = a[x[0]];")
        square = cp.ones((256, 256), "f")
        float((square @ square).sum())

        parts = parts_checked_against_nvml()
        assert 200 * MIB <= parts["live arrays"].size <= 202 * MIB
        assert parts["pool caches"].size >= 98 * MIB
        assert parts["device heap"].size == 128 * MIB
        assert "because of the kernel deep, at program0.py" in parts["kernels' stack"].detail
        assert parts["loaded code"].size > 0 and parts["cuBLAS"].size > 0
        assert holder_at(at_kept).size == 200 * MIB
        """,
        flags,
    )


@MODES
def test_pytorchs_memory_adds_up(check, flags):
    check(
        """
        import torch

        weight, at_weight = torch.ones(4096, 4096, device="cuda", requires_grad=True), line()
        staged, at_staged = torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True), line()
        loss = (weight @ weight).sum()
        loss.backward()
        at_backward = line(1)
        torch.cuda.synchronize()

        parts = parts_checked_against_nvml()
        live, cached = parts["live arrays"].size, parts["pool caches"].size
        assert abs(live - torch.cuda.memory_allocated()) <= 2 * MIB
        assert abs(live + cached - torch.cuda.memory_reserved()) <= 2 * MIB
        assert holder_at(at_weight).size == 64 * MIB <= holder_at(at_backward).size
        assert holder_at(at_staged).what == "buffers pinned by PyTorch"
        """,
        flags,
    )


def test_cupys_error_names_the_lines_and_a_size_that_works(check):
    stderr = check(
        """
        import cupy as cp

        kept, at_kept = cp.ones(600 * MIB, "u1"), line()
        try:
            cp.empty(8192 * MIB, "u1")
        except cp.cuda.memory.OutOfMemoryError as error:
            print(error)
            assert f"600 MiB  CuPy arrays (1), at {at_kept}" in str(error)
            assert would_fit(error) > 1024 * MIB
            cp.empty(would_fit(error), "u1")
        else:
            raise AssertionError("it fitted")
        """,
        NO_DISK,
    )
    assert "cannot allocate" not in stderr


@pytest.mark.parametrize("flags", [NO_DISK, ("--observe",)], ids=["paging", "observing"])
def test_pytorchs_error_in_backward_names_the_lines(check, flags):
    stderr = check(
        """
        import torch

        class Greedy(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())

            @staticmethod
            def backward(context, gradient):
                return torch.empty(2**40, dtype=torch.uint8, device="cuda")  # more than any GPU

        first, at_first = torch.ones(8 * MIB, device="cuda", requires_grad=True), line()
        second = torch.ones(4 * MIB, device="cuda", requires_grad=True)
        loss = Greedy.apply(first).sum() + (second * 2).sum()
        try:
            loss.backward()
        except torch.OutOfMemoryError as error:
            print(error)
            assert f"32 MiB  PyTorch arrays (1), at {at_first}" in str(error)
            assert re.search(rf"16 MiB  PyTorch arrays \\(.\\), at {line(4)}", str(error))
            assert would_fit(error) > 512 * MIB
        else:
            raise AssertionError("it fitted")
        """,
        flags,
    )
    assert "cannot allocate" not in stderr
