"""On loops, the policy loads little more than one that knows the future would."""

import gzip
import itertools
import random
from pathlib import Path

import pytest
from support.cuda import MiB

RECORDED = sorted(Path(__file__).with_name("access_logs").glob("*.gz"))
CHUNK = 32 * MiB
CAPACITY = 64  # chunks

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def replay(run, native_programs, tmp_path):
    def loaded_over_least(text):
        (tmp_path / "accesses").write_text(text)
        printed = run([native_programs / "replay", tmp_path / "accesses"], timeout=600).stdout
        loaded, least = map(int, printed.split())
        assert loaded >= 0.95 * least > 0
        return loaded / least

    return loaded_over_least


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
def test_a_made_up_loop(replay, name):
    assert replay(log_of(LOOPS[name])) <= 1.15


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name.partition(".")[0])
def test_a_loop_recorded_on_a_gpu(replay, path):
    assert replay(gzip.decompress(path.read_bytes()).decode()) <= 1.15
