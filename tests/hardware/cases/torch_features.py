"""PyTorch's features while data is paged."""

import shared_features as shared
import torch
import torch.nn.functional as F
import torch_kit as kit
from shared_features import BLOCK, Ballast, holds, paging
from torch_kit import reset  # noqa: F401 (the runner calls it)


def case_allocator_statistics():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with paging():
        arrays = [kit.full(BLOCK, i) for i in range(12)]
        assert all(holds(array, i) for i, array in enumerate(arrays))
    assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated() == before + 12 * BLOCK
    assert torch.cuda.memory_snapshot() and "Allocated memory" in torch.cuda.memory_summary()
    del arrays
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() >= before + 12 * BLOCK


def case_cudnn_benchmark():
    x, weight = kit.random(8, 128, 32, 32), kit.random(128, 128, 3, 3)
    expected = F.conv2d(x.cpu(), weight.cpu())
    with paging(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        ballast = Ballast(kit)
        ballast.sweep(x)
        torch.testing.assert_close(F.conv2d(x, weight).cpu(), expected, atol=1e-2, rtol=1e-2)
    ballast.check()


def case_streams_ordered_by_events():
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    with paging():
        arrays = [kit.full(BLOCK, i) for i in range(12)]
        total = kit.full(BLOCK, 0)
        kit.synchronize()
        for array in arrays:
            with torch.cuda.stream(producer):
                doubled = array * 2
            consumer.wait_stream(producer)
            with torch.cuda.stream(consumer):
                total += doubled
            doubled.record_stream(consumer)
        kit.synchronize()
    assert holds(total, 2 * sum(range(12)))


def case_graph():
    x, weight = kit.random(2048, 2048), kit.random(2048, 2048, seed=1)
    ballast = Ballast(kit)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    kit.synchronize()
    with torch.cuda.stream(stream):
        (x @ weight).relu()  # cuBLAS cannot start up inside a capture
    kit.synchronize()
    ballast.sweep(x, weight)
    with torch.cuda.graph(graph, stream=stream):
        y = (x @ weight).relu() + 1
    with paging():
        for _ in range(3):
            x += 0.125
            ballast.sweep(x, weight, y)
            graph.replay()
            torch.testing.assert_close(y, (x @ weight).relu() + 1, atol=1e-3, rtol=1e-3)
    ballast.check()


def case_training_matches_the_cpu():
    def losses(device, between_passes):
        torch.manual_seed(0)
        layers = torch.nn.Linear(1024, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 1024)
        model = torch.nn.Sequential(*layers).to(device)
        x = torch.randn(256, 1024).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x)
            between_passes(*model.parameters())
            loss.backward()
            optimizer.step()
            yield loss.item()

    with paging():
        actual = list(losses("cuda", Ballast(kit).sweep))
    torch.testing.assert_close(actual, list(losses("cpu", lambda *_: None)), atol=0, rtol=1e-4)


def case_dlpack_and_the_array_interface():
    import cupy as cp

    tensor, array = kit.full(BLOCK, 1), cp.full(BLOCK // 4, 10, cp.float32)
    ballast = Ballast(kit)
    with paging():
        for to_cupy, to_torch in (cp.from_dlpack, torch.from_dlpack), (cp.asarray, torch.as_tensor):
            ballast.sweep(tensor, array)
            as_array, as_tensor = to_cupy(tensor), to_torch(array)
            assert as_array.data.ptr == tensor.data_ptr() and as_tensor.data_ptr() == array.data.ptr
            as_array += 1
            as_tensor += 1
    assert holds(tensor, 3) and holds(array, 12)


def case_emptying_the_pool_returns_memory():
    shared.emptying_the_pool_returns_memory(kit)


def case_the_driver_gets_freed_memory_back():
    shared.the_driver_gets_freed_memory_back(kit)


def case_evict_then_prefetch():
    shared.evict_then_prefetch(kit)


def case_kept_data_stays_on_the_gpu():
    shared.kept_data_stays_on_the_gpu(kit)


def case_threads_page_at_once():
    shared.threads_page_at_once(kit)


def case_random_allocations_keep_their_data():
    shared.random_allocations_keep_their_data(kit)


def case_a_request_past_every_tier_is_refused():
    shared.a_request_past_every_tier_is_refused(kit)


def case_a_tiny_array_does_not_pin_a_freed_block():
    shared.a_tiny_array_does_not_pin_a_freed_block(kit)


def case_holes_serve_larger_requests():
    shared.holes_serve_larger_requests(kit)


def case_out_of_memory_explains_itself():
    shared.out_of_memory_explains_itself(kit)
