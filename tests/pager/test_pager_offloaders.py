"""The notice about another offloader on top of oversub."""

import importlib.util
import sys
from pathlib import Path

import pytest
from support.paging import said, start

# Dask-CUDA needs a GPU to be imported. This is how it comes to spill.
DEVICE_HOST_FILE = """
def device_to_host(value):
    return ("serialized", value)

class DeviceHostFile:
    def __init__(self):
        self.spill = device_to_host
"""


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs Accelerate")
def test_accelerate_is_named_once_and_only_if_it_offloads(cuda):
    start(device="16M")
    import accelerate
    import torch

    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

    data = torch.ones(4)
    accelerate.dispatch_model(model(), {"0": "cpu", "1": "cpu"}, force_hooks=True)(data)
    assert "Accelerate" not in said()
    assert torch.equal(accelerate.cpu_offload(model(), "cpu")(data), model()(data))
    assert said().count("Accelerate is offloading") == 1
    accelerate.cpu_offload_with_hook(model(), "cpu")
    assert said().count("Accelerate is offloading") == 1


def test_dask_cuda_is_named_once_and_only_if_it_spills(cuda):
    Path("dask_cuda").mkdir()
    Path("dask_cuda/device_host_file.py").write_text(DEVICE_HOST_FILE)
    sys.path.insert(0, ".")
    start(device="16M")
    assert "oversub.frameworks.offloaders" not in sys.modules
    store = importlib.import_module("dask_cuda.device_host_file").DeviceHostFile()
    assert "Dask-CUDA" not in said()
    assert [store.spill(value) for value in (1, 2)] == [("serialized", 1), ("serialized", 2)]
    assert said().count("Dask-CUDA is spilling") == 1
