"""On loops, the policy loads little more than one that knows the future would.

A log's first line is "oversub-accesses 1 <chunk size> <device capacity>". Each other line is a
letter and the numbers of some chunks:

    n  a new chunk, and its size      d  a pool took these back: they are dead
    u  one call uses these            r  the pool handed these out again
    f  these were freed
"""

import bisect
import collections
import gzip
import itertools
import math
import random
from pathlib import Path

import pytest
from made_up import US, MadeUp, MiB

from oversub.tools.tune import replay
from oversub.tools.tune.replay import Choice

RECORDED = sorted(Path(__file__).with_name("access_logs").glob("*.gz"))
CHUNK = 32 * MiB
CAPACITY = 64  # chunks
PAGERS_OWN = 2 * MiB

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def never_extrapolated(monkeypatch):
    monkeypatch.setattr(replay, "EFFORT", 900)


def loaded_in_second_half(lines, chunk_size, capacity):
    """With kernels that take no time, so that the bus is the bottleneck."""
    trace, chunks = MadeUp(), {}
    for index, (letter, *numbers) in enumerate(lines):
        if index == len(lines) // 2:
            trace.mark()
        if letter == "n":
            chunks[numbers[0]] = trace.allocate(numbers[1]), numbers[1]
            trace.hand_out(*chunks[numbers[0]])
        elif letter == "u":
            trace.launch(*(chunks[number][0] for number in numbers), takes=2 * US)
        else:
            tell = {"d": trace.take_back, "r": trace.hand_out, "f": trace.free}[letter]
            for number in numbers:
                tell(*chunks[number])
    trace.mark()
    (prediction,) = trace.predict(Choice(capacity + PAGERS_OWN, chunk_size=chunk_size))
    return prediction.between(*trace.marks).to_device


def least_loaded_in_second_half(lines, capacity):
    """Belady's rule. Dead data leaves at once, and costs nothing to bring back."""
    sizes = dict(numbers for letter, *numbers in lines if letter == "n")
    uses = collections.defaultdict(list)
    for index, (letter, *numbers) in enumerate(lines):
        for chunk in numbers if letter == "u" else ():
            uses[chunk].append(index)

    def next_use(chunk):
        later = bisect.bisect_left(uses[chunk], index)
        return uses[chunk][later] if later < len(uses[chunk]) else math.inf

    resident, with_data, held, loaded = set(), set(), 0, 0
    for index, (letter, *numbers) in enumerate(lines):
        for chunk in numbers:
            if letter == "u" and chunk not in resident:
                loaded += sizes[chunk] * (chunk in with_data and index >= len(lines) // 2)
                held += sizes[chunk]
                resident.add(chunk)
                with_data.add(chunk)
            elif letter in "df":
                held -= sizes[chunk] * (chunk in resident)
                resident.discard(chunk)
                with_data.discard(chunk)
        while held > capacity:
            resident.remove(victim := max(resident, key=next_use))
            held -= sizes[victim]
    return loaded


def loaded_over_least(text):
    head, *rest = text.splitlines()
    chunk_size, capacity = map(int, head.split()[2:])
    lines = [(letter, *map(int, numbers)) for letter, *numbers in map(str.split, rest)]
    loaded = loaded_in_second_half(lines, chunk_size, capacity)
    least = least_loaded_in_second_half(lines, capacity)
    print(f"{loaded / least:.3f} x the least")
    assert loaded >= 0.95 * least > 0
    return loaded / least


def log_of(calls):
    """Each call is the names of the chunks that it uses."""
    lines, numbers = [f"oversub-accesses 1 {CHUNK} {CAPACITY * CHUNK}"], {}
    for call in calls:
        for name in call:
            if name not in numbers:
                numbers[name] = len(numbers)
                lines.append(f"n {numbers[name]} {CHUNK}")
        lines.append(" ".join(["u", *(str(numbers[name]) for name in call)]))
    return "\n".join(lines)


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


LOOPS = {
    "three times the GPU": cycle(96),
    "eight times the GPU": cycle(256),
    "large arrays": cycle(12, chunks=16, steps=24),
    "there and back": there_and_back(),
    "wandering temporaries": wandering_temporaries(),
    "a new phase": new_phase(),
    "two rates": two_rates(),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_made_up_loop(name):
    assert loaded_over_least(log_of(LOOPS[name])) <= 1.15


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name.partition(".")[0])
def test_a_loop_recorded_on_a_gpu(path):
    assert loaded_over_least(gzip.decompress(path.read_bytes()).decode()) <= 1.15
