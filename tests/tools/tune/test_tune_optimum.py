"""On loops, the pager is nearly as fast and as thrifty as a schedule that knows the future.

`recorded/` has the steps of real jobs, as scripts for the replay. bench/gpu/record_steps.py writes
them.
"""

import itertools
import lzma
import random
import statistics
from pathlib import Path

import clairvoyant
import pytest
from made_up import US, MadeUp, MiB

from oversub.tools.tune import replay
from oversub.tools.tune.replay import Choice, Progress
from oversub.tools.tune.script import script_of
from oversub.tools.tune.speeds import Speeds

TARGET = 1.15
PAGERS_OWN = 2 * MiB
CHUNK = 32 * MiB
CAPACITY = 64 * CHUNK

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def never_extrapolated(monkeypatch):
    monkeypatch.setattr(replay, "EFFORT", 900)


def progress_of(lines, capacity, chunk_size, folder, **speeds):
    (script := folder / "script").write_text("".join(lines))
    printed = replay.play(
        script, Choice(capacity + PAGERS_OWN, chunk_size=chunk_size), Speeds(**speeds)
    )
    return [Progress(*map(float, words[1:-2])) for words in printed]


def against_the_best(lines, capacity, chunk_size, marks, folder):
    """The ratios of the time and of the bytes loaded, between two marks."""
    reached = progress_of(lines, capacity, chunk_size, folder)
    ours = reached[marks[1]].plus(reached[marks[0]], -1)
    best = clairvoyant.best(lines, capacity, chunk_size, Speeds(), marks)
    ratios = ours.seconds / best.seconds, ours.to_device / best.loaded
    print("{:.2f} x the time, {:.2f} x the bytes".format(*ratios))
    return ratios


def recorded(name):
    with lzma.open(Path(__file__).with_name("recorded") / f"{name}.xz", "rt") as file:
        return list(file)


def script_for(calls, takes):
    """Each call is the names of the chunks that it reads. The marks span the second half."""
    trace, addresses = MadeUp(), {}
    for name in dict.fromkeys(itertools.chain(*calls)):
        addresses[name] = trace.allocate(CHUNK)
        trace.launch(addresses[name], takes=takes, kernel=2)
    for index, call in enumerate(calls):
        if index == len(calls) // 2:
            trace.synchronize()
            trace.mark()
        trace.launch(*(addresses[name] for name in call), trace.result(), takes=takes)
    trace.synchronize()
    trace.mark()
    return list(script_of(trace.program(), Speeds(), trace.marks))


def array(name, chunks=2):
    return [(name, index) for index in range(chunks)]


def cycle(arrays, chunks=2, steps=10):
    return [array(name, chunks) for _ in range(steps) for name in range(arrays)]


def there_and_back():
    layers = [*range(96), *reversed(range(96))]
    return [array(layer) for _ in range(10) for layer in layers]


def wandering_temporaries():
    choose = random.Random(1).choice
    return [[*call, ("temporary", choose(range(4)))] for call in cycle(96)]


def new_phase():
    return cycle(96, steps=4) + [array(name) for _ in range(16) for name in range(95, 15, -1)]


def two_rates():
    often = itertools.cycle(range(8))
    return [call + array(("often", next(often))) for call in cycle(96)]


def accumulation():
    """Four batches, and then an optimizer that has data of its own."""
    batch = [array(layer) for layer in [*range(48), *reversed(range(48))]]
    optimizer = [array(layer) + array(("state", layer)) for layer in range(48)]
    return (4 * batch + optimizer) * 6


def evaluation_between_steps():
    step = [array(layer) for layer in [*range(64), *reversed(range(64))]]
    return (3 * step + step[:64]) * 4


LOOPS = {
    "a sixteenth over": cycle(34),
    "an eighth over": cycle(36),
    "a quarter over": cycle(40),
    "a half over": cycle(48),
    "accumulation": accumulation(),
    "evaluation between steps": evaluation_between_steps(),
    "three times the GPU": cycle(96),
    "eight times the GPU": cycle(256),
    "large arrays": cycle(12, chunks=16, steps=24),
    "there and back": there_and_back(),
    "wandering temporaries": wandering_temporaries(),
    "a new phase": new_phase(),
    "two rates": two_rates(),
}


KERNELS = {"quick": 2 * US, "slow": 800 * US}
# By job: the device budget in MiB, and how many of its last steps are judged.
JOBS = {
    "lora": (3172, 3),
    "fine_tuning": (3172, 3),
    "diffusion": (3172, 3),
    "llama": (2046, 1),
    "adamw_fused": (2046, 3),
}
# The most time and bytes, for those that miss the target. docs/benchmarks.md says why they do.
SHORT_OF_TARGET = {
    "a sixteenth over, slow": (TARGET, 1.4),
    "an eighth over, slow": (TARGET, 1.3),
    "a quarter over, quick": (1.2, TARGET),
    "a quarter over, slow": (TARGET, 1.6),
    "a half over, slow": (TARGET, 1.4),
    "lora": (TARGET, 1.2),
    "fine_tuning": (1.25, TARGET),
}
# The fastest schedule here buys its time with loads.
LEAST_BYTES = {"a sixteenth over, quick": 0.85}


def assert_near_the_best(name, ratios):
    most_time, most_bytes = SHORT_OF_TARGET.get(name, (TARGET, TARGET))
    is_sound = ratios[0] > 0.99 and ratios[1] > LEAST_BYTES.get(name, 0.9)
    assert is_sound, "the schedule to compare with is a poor one"
    assert ratios[0] <= most_time
    assert ratios[1] <= most_bytes


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", LOOPS)
def test_a_made_up_loop(name, kernels, tmp_path):
    lines = script_for(LOOPS[name], KERNELS[kernels])
    ratios = against_the_best(lines, CAPACITY, CHUNK, (0, 1), tmp_path)
    assert_near_the_best(f"{name}, {kernels}", ratios)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_recorded_on_a_gpu(name, tmp_path):
    capacity, steps = JOBS[name]
    marks = -2 - steps, -2  # The last mark follows the checksum.
    ratios = against_the_best(recorded(name), capacity * MiB, 64 * MiB, marks, tmp_path)
    assert_near_the_best(name, ratios)


def test_the_slower_the_bus_the_less_is_loaded_to_save_remaps(tmp_path):
    def loaded(bus):
        reached = progress_of(recorded("diffusion"), 3172 * MiB, 64 * MiB, tmp_path, bus=bus)
        return reached[-2].to_device - reached[-5].to_device

    assert loaded(5e9) < 0.95 * loaded(55e9)


def test_the_replay_times_launches_as_the_pager_does(tmp_path):
    """These end too soon to have read their arrays, which so come to stay where they are."""
    trace = MadeUp()
    arrays = [trace.allocate(4 * CHUNK) for _ in range(32)]
    for address in arrays:
        trace.launch(address, takes=800 * US, kernel=2)
    for _ in range(6):
        for address in arrays:
            trace.launch(address, trace.result(), takes=2 * US)
        trace.synchronize()
        trace.mark()
    lines = script_of(trace.program(), Speeds(), trace.marks)
    reached = progress_of(lines, CAPACITY, CHUNK, tmp_path)
    assert reached[-1].to_device - reached[-3].to_device < CAPACITY / 4


@pytest.mark.parametrize(
    ("name", "step", "speeds"),
    [
        ("lora", 3, {}),
        # Its pool grows in the second step, so its activations have new addresses in the third.
        ("fine_tuning", 4, {}),
        ("diffusion", 3, {}),
        # Its moves have settled by the third step, which still pins the last of the host tier.
        ("adamw_fused", 3, {"pinning": 1e13}),
        ("adamw_fused", 4, {}),
    ],
)
def test_a_job_soon_runs_at_its_steady_speed(name, step, speeds, tmp_path):
    reached = progress_of(recorded(name), JOBS[name][0] * MiB, 64 * MiB, tmp_path, **speeds)
    times = [b.seconds - a.seconds for a, b in itertools.pairwise(reached[step - 2 : -1])]
    assert times[0] <= 1.1 * statistics.median(times[1:])
