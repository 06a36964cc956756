"""PyTorch's foreach arguments: the slots in use are found, and the stale ones are not."""

import ctypes
from ctypes import c_double, c_float, c_int, c_uint8, c_uint16, c_uint64
from pathlib import Path

import pytest
from support import simulator
from support.cuda import OUT, MiB
from support.paging import Array, evicted, settle, start

import oversub
from oversub import _native
from oversub.tools import trace
from oversub.tools.tune.program import Launch, read_program
from oversub.tools.tune.records import Flag

SLOTS = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}
PLAIN, FUSED = "18TensorListMetadataI", "32FusedOptimizerTensorListMetadataI"
SCALARS = {
    "28TensorListScalarListMetadataIf": c_float,
    "28TensorListScalarListMetadataId": c_double,
}


def kernel_name(form, lists):
    return f"_ZN2at6native25multi_tensor_apply_kernelINS0_{form}Li{lists}EEEEEvT_".encode()


def metadata(form, lists, large=False):
    """An argument with the fields of that struct in ATen's MultiTensorApply.cuh."""
    if large:  # From 2.12, for CUDA 13.
        most, blocks, slot_number = [770, 448, 336, 252, 210][lists - 1], 2240, c_uint16
    else:
        most, blocks, slot_number = SLOTS[lists], 320, c_uint8
    slots = min(most, 672 if large else 96) if form in SCALARS else most
    fields = [("addresses", c_uint64 * slots * lists), ("lengths", c_uint64 * slots)]
    if form != PLAIN:
        fields.append(("extras", SCALARS.get(form, c_uint64) * slots))
    fields += [("slot_of_block", slot_number * blocks), ("piece_of_block", c_int * blocks)]
    if form not in SCALARS:
        fields.append(("first_tensor", c_int))
    return type("Metadata", (ctypes.Structure,), {"_fields_": fields})()


@pytest.fixture(scope="module")
def decode(stand_in):
    core = Path(_native.__file__).with_name("liboversub.so")
    flags = (f"-I{simulator.ROOT / 'native'}", core, f"-Wl,-rpath,{core.parent}")
    library = ctypes.CDLL(stand_in("foreach_layout", "libforeach.so", *flags))

    def call(name, argument, blocks, size=None):
        words, size = (c_uint64 * 1000)(), c_uint64(size or ctypes.sizeof(argument))
        count = library.decode(name, ctypes.byref(argument), size, c_uint64(blocks), words)
        return None if count < 0 else set(words[:count])

    return call


@pytest.mark.parametrize("lists", SLOTS)
@pytest.mark.parametrize("form", [PLAIN, FUSED, *SCALARS])
@pytest.mark.parametrize("large", [False, True])
def test_exactly_the_slots_that_the_blocks_use_are_read(decode, form, lists, large):
    argument = metadata(form, lists, large)
    for index, row in enumerate(argument.addresses):
        row[:] = range(1000 * index + 1000, 1000 * index + 1000 + len(row))
    argument.slot_of_block[:6] = [0, 0, 1, 2, 2, 29]
    expected = {address for row in argument.addresses for address in row[:3]}
    if form == FUSED:
        argument.extras[:4] = [1, 2, 3, 4]
        expected |= {1, 2, 3}
    assert decode(kernel_name(form, lists), argument, blocks=5) == expected


def test_a_large_argument_has_more_slots_than_a_byte_can_number(decode):
    argument = metadata(PLAIN, 1, large=True)
    argument.addresses[0][:] = range(1, 771)
    argument.slot_of_block[1999] = 299
    assert decode(kernel_name(PLAIN, 1), argument, blocks=2000) == set(range(1, 301))


def test_anything_unfamiliar_is_left_to_the_plain_scan(decode):
    argument, name = metadata(PLAIN, 2), kernel_name(PLAIN, 2)
    assert decode(name, argument, blocks=1) == {0}
    assert decode(name, argument, blocks=1, size=ctypes.sizeof(argument) + 8) is None
    assert decode(name, argument, blocks=0) is decode(name, argument, blocks=321) is None
    for other in (kernel_name(PLAIN, 1), kernel_name(PLAIN, 12), name.replace(b"multi", b"other")):
        assert decode(other, argument, blocks=1) is None
    argument.slot_of_block[0] = 64
    assert decode(name, argument, blocks=1) is None


def plain_kernel(cuda, argument):
    name = kernel_name(PLAIN, 1)
    text = b".version 8.0\n.target sm_75\n.address_size 64\n"
    text += b".visible .entry %s(.param .align 8 .b8 list[%d]) { trap; }"
    module = cuda.cuModuleLoadData(OUT, text % (name, ctypes.sizeof(argument)))
    return cuda.cuModuleGetFunction(OUT, module, name)


def test_a_launch_pages_in_no_stale_slot(cuda):
    start(device="32M", torture=True)
    arrays, argument = evicted(cuda, 4), metadata(PLAIN, 1)
    for slot, array in enumerate(arrays):
        argument.addresses[0][slot], argument.lengths[slot] = array.pointer, array.words
        argument.slot_of_block[slot] = slot
    cuda.launch(plain_kernel(cuda, argument), argument, grid=2)
    assert settle().moved.to_device == 2 * arrays[0].size
    for array, added in zip(arrays, [1, 1, 0, 0], strict=True):
        array.check(added)


def traced_launches(bare_cuda):
    oversub.start(trace="run.trace")
    cuda = bare_cuda.start()
    array, argument = Array(cuda, 4 * MiB), metadata(PLAIN, 1)
    argument.addresses[0][0], argument.lengths[0] = array.pointer, array.words
    cuda.launch(plain_kernel(cuda, argument), argument, grid=1)
    cuda.synchronize()


def test_a_trace_tells_foreach_launches_from_others(run, tmp_path):
    run(traced_launches)
    calls = read_program(trace.read(tmp_path / "run.trace"), 0).calls
    kernels = [call.kernel for call in calls if isinstance(call, Launch)]
    assert [bool(kernel.flags & Flag.FOREACH) for kernel in kernels] == [False, True]
