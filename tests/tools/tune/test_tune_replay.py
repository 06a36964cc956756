"""Predictions lie between the least time that the links allow and not much more."""

import pytest
from made_up import MS, STREAMING, US, GiB, MadeUp, MiB, reading, updating
from pytest import approx

from oversub.tools.trace import TraceError
from oversub.tools.tune import program, records, replay
from oversub.tools.tune.advice import Question, advise
from oversub.tools.tune.replay import Choice, replayer_for
from oversub.tools.tune.speeds import Speeds, choose_speeds

ROOMY, THIRD = Choice(4 * GiB), Choice(1 * GiB)
OVERFLOW = 2 * GiB


def test_with_room_a_replay_takes_as_long_as_the_run():
    trace = reading(takes=5 * MS)
    step = trace.per_step(ROOMY)
    assert step.seconds == approx((trace.marks[1] - trace.marks[0]) / 4e9, rel=0.01)
    assert step.seconds == approx(24 * 0.005, rel=0.01)
    assert step.to_device == step.to_host == step.stalled_seconds == 0


@pytest.mark.parametrize("bus", [10e9, 25e9])
def test_data_that_is_read_crosses_the_bus_one_way(bus):
    step = reading().per_step(THIRD, bus=bus)
    assert OVERFLOW / bus <= step.seconds <= 1.3 * OVERFLOW / bus
    assert step.to_host < step.to_device / 20


def test_data_that_is_updated_is_written_back():
    step = updating().per_step(THIRD)
    assert step.to_host == approx(step.to_device, rel=0.05)
    assert step.to_host >= OVERFLOW


def test_single_passes_go_over_the_bus():
    step = updating(flags=STREAMING).per_step(THIRD)
    assert step.over_the_bus == approx(OVERFLOW, rel=0.1)
    assert step.to_device < OVERFLOW / 10


def test_prefetching_hides_the_bus_behind_long_kernels():
    trace = reading(takes=10 * MS)
    assert trace.per_step(THIRD).seconds == approx(0.24, rel=0.03)


def test_a_slow_remap_limits_small_chunks():
    trace = reading(count=12, size=32 * MiB)
    choice = Choice(128 * MiB, chunk_size=2 * MiB)
    step = trace.per_step(choice, map=1e-3, map_under_load=1e-3, unmap=0)
    assert step.seconds == approx(step.to_device / (2 * MiB) * 1e-3, rel=0.15)


def test_a_cache_that_is_copied_to_grow_keeps_part_of_itself_in_memory():
    size, trace = 160 * MiB, MadeUp()
    *cache, spare = trace.filled(41, size)
    for block in cache:
        trace.hand_out(block, size)

    def token():
        nonlocal spare
        for keys in range(0, len(cache), 2):
            for index in keys, keys + 1:
                trace.hand_out(spare, size)
                trace.launch(spare, cache[index], takes=100 * US, kernel=2)
                cache[index], spare = spare, cache[index]
                trace.take_back(spare, size)
            trace.launch(trace.result(), *cache[keys : keys + 2], takes=100 * US)

    step = trace.loop(token, warmup=2, steps=2).per_step(Choice(GiB, 3 * GiB))
    assert step.from_spill < 1.6 * (len(cache) * size - 4 * GiB)


def test_what_fits_in_neither_budget_is_read_from_disk():
    step = reading(own_memory=512 * MiB).per_step(Choice(GiB, 1536 * MiB), disk_read=1e9)
    assert GiB <= step.from_spill <= 1.7 * GiB
    assert step.seconds == approx(step.from_spill / 1e9, rel=0.25)


def test_host_frames_are_pinned_once():
    trace = reading()
    fast, slow = (trace.predict(THIRD, pinning=rate)[0] for rate in (1e12, 1e9))
    extra = slow.progress[trace.marks[1]].seconds - fast.progress[trace.marks[1]].seconds
    assert extra == approx(slow.host_chunks / 1e9, rel=0.15)


def test_static_placement_is_ruinous_for_a_kernel_that_reads_again():
    trace = reading(takes=5 * MS)
    static = trace.per_step(Choice(GiB, placement="static"))
    assert static.to_device == 0
    assert static.seconds > 10 * trace.per_step(THIRD).seconds


def test_an_array_that_its_pool_took_back_is_not_copied():
    trace = MadeUp()
    temporaries = [trace.allocate(128 * MiB) for _ in range(24)]

    def step():
        for each in temporaries:
            trace.hand_out(each, 128 * MiB)
            trace.launch(each, takes=MS)
            trace.take_back(each, 128 * MiB)

    step = trace.loop(step).per_step(THIRD)
    assert step.to_host == step.to_device == 0


def test_a_paged_runs_stalls_are_not_the_programs_own_time():
    trace = MadeUp()
    (array,) = trace.filled(1, 64 * MiB)

    def step():
        trace.think(3 * MS)
        trace.stall(50 * MS)
        trace.launch(array, takes=2 * MS)

    assert trace.loop(step).per_step(ROOMY).seconds == approx(0.005, rel=0.02)


@pytest.mark.parametrize(("remaps", "own_time"), [(True, 0.010), (False, 0.016)])
def test_nor_are_the_waits_for_its_remaps(remaps, own_time):
    trace = MadeUp()
    (array,) = trace.filled(1, 64 * MiB)
    trace.move("to_host", MiB, US)

    def step():
        for index in range(10):
            trace.think(4 * MS if index % 5 == 4 else MS)
            if remaps and index % 5 >= 3:  # One that delays nothing takes nothing off.
                trace.remap(3 * MS if index % 5 == 4 else MS // 2)
            trace.launch(array, takes=US)

    assert trace.loop(step).per_step(ROOMY).seconds == approx(own_time, rel=0.03)


@pytest.mark.parametrize(("flags", "passes"), [(records.Flag.FOREACH, 1), (0, 4)])
def test_an_optimizer_that_fitted_is_replayed_a_group_at_a_time(flags, passes):
    size = 128 * MiB
    trace = MadeUp()
    weights, spare = trace.filled(24, size), [trace.allocate(size) for _ in range(24)]

    def step():
        for kernel in 1, 2:
            for weight in weights:
                trace.launch(weight, weight, takes=100 * US, kernel=kernel, flags=flags)
        for weight, temporary in zip(weights, spare, strict=True):
            trace.hand_out(temporary, size)
            trace.launch(weight, temporary, takes=100 * US, kernel=3, flags=flags)
        for weight, temporary in zip(weights, spare, strict=True):
            trace.launch(weight, temporary, takes=100 * US, kernel=4, flags=flags)
        for temporary in spare:
            trace.take_back(temporary, size)

    loaded = trace.loop(step).per_step(THIRD).to_device
    assert passes * OVERFLOW <= loaded <= passes * 1.8 * OVERFLOW


def test_launches_that_were_not_timed_take_as_long_as_their_like():
    trace = MadeUp()
    small, large = trace.filled(1, 8 * MiB) + trace.filled(1, 64 * MiB)
    trace.move("to_host", MiB, US)  # So the waits say nothing.
    trace.launch(small, takes=MS)
    trace.launch(large, takes=8 * MS)
    trace.launch(large, takes=900 * MS, on_host=MiB)
    trace.loop(lambda: [trace.launch(each, takes=0, timed=False) for each in (small, large, large)])
    assert trace.per_step(ROOMY).seconds == approx(0.017, rel=0.02)


def test_a_replay_gives_the_same_result_each_time():
    first, second = (updating().predict(Choice(GiB, 1 * GiB))[0] for _ in range(2))
    assert first == second
    assert not first.extrapolated


def test_a_long_replay_is_extrapolated(monkeypatch):
    trace = MadeUp()
    arrays = trace.filled(24, 128 * MiB)
    trace.loop(lambda: [trace.launch(each, takes=MS) for each in arrays], steps=40)
    (whole,) = trace.predict(THIRD)
    understand = replay.Replayer._understand
    monkeypatch.setattr(
        replay.Replayer,
        "_understand",
        lambda self, choice, lines: understand(self, choice, lines[: len(lines) // 2]),
    )
    (half,) = trace.predict(THIRD)
    assert half.extrapolated
    assert half.between(*trace.marks).seconds == approx(whole.between(*trace.marks).seconds, 0.1)
    monkeypatch.undo()
    monkeypatch.setattr(replay, "EFFORT", 0)
    assert trace.predict(THIRD)[0].extrapolated


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        (Choice(64 * MiB, 400 * MiB), "one operation needs 512 MiB at once"),
        (Choice(GiB, 200 * MiB), "the program itself holds 256 MiB"),
        (Choice(GiB, 512 * MiB, placement="static"), "cannot allocate 512 MiB"),
    ],
)
def test_budgets_that_have_no_prediction_say_why(choice, reason):
    (prediction,) = reading(count=4, size=512 * MiB, own_memory=256 * MiB).predict(choice)
    assert reason in prediction.refusal


def advice_for(trace, **asked):
    program = trace.program()
    with replayer_for(program, Speeds(), trace.marks) as replayer:
        return advise(replayer, program.peak, Question(*trace.marks, 0.1, **asked))


def test_work_that_the_bus_would_slow_is_given_all_it_needs():
    advice = advice_for(reading(count=12))
    assert 1536 * MiB < advice.recommended.choice.device_budget <= 1664 * MiB
    assert advice.recommended.choice.host_budget < 512 * MiB
    assert advice.by_setting == []


def test_work_that_hides_the_bus_is_given_little():
    advice = advice_for(reading(count=12, takes=20 * MS))
    choice = advice.recommended.choice
    assert choice.device_budget <= 512 * MiB
    assert choice.device_budget + choice.host_budget > 1536 * MiB
    assert advice.slowdown(advice.recommended) <= 1.1
    assert choice.placement == "adaptive"


def test_a_setting_is_recommended_where_it_gains():
    advice = advice_for(reading(count=12, size=64 * MiB), device_budgets=[128 * MiB])
    usual = advice.by_setting[0]
    assert advice.recommended.choice.device_budget == 128 * MiB
    assert advice.recommended.choice != usual.choice
    assert advice.slowdown(advice.recommended) < 0.9 * advice.slowdown(usual)


def test_speeds_come_from_options_then_the_trace_then_defaults():
    trace = reading()
    for _ in range(64):
        trace.think(8 * MS)
        trace.move("to_spill", 8_000_000, 24 * MS)  # Three at a time.
    for _ in range(64):
        trace.think(MS)
        trace.move("to_device", 20_000_000, 2 * MS)
    speeds = choose_speeds(trace.program(), None, None)
    assert (speeds.bus, speeds.disk_write) == approx((20e9, 1e9), rel=0.05)
    assert speeds.disk_read == Speeds().disk_read
    assert speeds.origins == {"bus": "trace", "disk_write": "trace"}
    speeds = choose_speeds(trace.program(), 5e9, None)
    assert (speeds.bus, speeds.origins["bus"]) == (5e9, "option")


def written_by_last_launch(trace):
    return [each.name for each in trace.program().calls[-1].operands if each.is_written]


def test_what_a_launch_wrote_is_guessed():
    trace = MadeUp()
    first, second, *_ = trace.filled(8, 4 * MiB)
    trace.launch(first, second, takes=US)
    assert written_by_last_launch(trace) == [0, 1]
    trace.launch(first, second, second, takes=US, flags=STREAMING)
    assert written_by_last_launch(trace) == [1]
    trace.launch(first, first, result := trace.allocate(4 * MiB), takes=US, flags=STREAMING)
    assert written_by_last_launch(trace) == [8]
    trace.launch(first, result + 64, takes=US)
    assert written_by_last_launch(trace) == [8]


def test_beside_a_small_operand_only_arrays_of_one_size_are_taken_to_change():
    trace = MadeUp()
    (weights,), (small,) = trace.filled(1, 6 * MiB), trace.filled(1, 512)
    first, second, *_ = trace.filled(8, 4 * MiB)
    trace.launch(weights, small, takes=US)
    assert written_by_last_launch(trace) == []
    trace.launch(first, second, small, takes=US)
    assert written_by_last_launch(trace) == [1, 2]


def test_kernels_that_read_over_the_bus_show_its_speed():
    trace = MadeUp()
    (array,) = trace.filled(1, 100_000_000)
    for _ in range(8):
        trace.launch(array, trace.result(), takes=4 * MS, flags=STREAMING, on_host=92_000_000)
    assert choose_speeds(trace.program(), None, None).bus == approx(25e9, rel=0.01)


def test_a_few_threads_cannot_flood_the_bus():
    trace = MadeUp()
    arrays = trace.filled(8, 4 * MiB)
    trace.loop(lambda: trace.launch(arrays[-1], trace.result(), takes=100 * US, threads=256))
    assert 0 < trace.per_step(Choice(16 * MiB, placement="static")).over_the_bus <= 4 * MiB


def test_a_trace_of_very_many_events_is_replayed_in_part(monkeypatch):
    monkeypatch.setattr(program, "MOST_EVENTS", 200)
    trace = reading()
    assert 0 < trace.program().end < trace.marks[0]
    assert "200 events" in trace.program().cut_by


def test_calls_of_a_later_version_are_refused():
    trace = reading()
    trace.facts[records.VERSION_FACT] = "2"
    with pytest.raises(TraceError, match=r"version 2.*upgrade oversub"):
        trace.program()


@pytest.mark.parametrize("payload", [b"\x01", bytes(8)])
def test_a_malformed_call_is_refused(payload):
    trace = reading()
    trace.add(records.Kind.LAUNCH, payload)
    with pytest.raises(TraceError, match="is damaged"):
        trace.program()
