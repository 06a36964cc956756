"""From the traces of a run on a GPU to advice, with what its reader should know about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from oversub.config.sizes import format_size
from oversub.config.wording import printable
from oversub.errors import SettingError
from oversub.tools.trace import Trace, TraceError
from oversub.tools.tune.advice import Advice, Question, advise
from oversub.tools.tune.kernels import KernelCosts
from oversub.tools.tune.program import Copy, Launch, Program, Wait, gpu_use, read_program
from oversub.tools.tune.replay import replayer_for
from oversub.tools.tune.speeds import Speeds, choose_speeds

# Of the time. Below this, what is not modelled matters little.
_NOTABLE_SHARE = 0.2


@dataclass(frozen=True)
class Findings:
    program: Program
    speeds: Speeds
    own_host_memory: int
    advice: Advice
    notes: list[str]


def examine(
    traces: list[Trace],
    *,
    device_budgets: Sequence[int] = (),
    host_budgets: Sequence[int] = (),
    skip: float = 0,
    tolerance: float = 0.1,
    bus_speed: float | None = None,
    disk_speed: float | None = None,
) -> Findings:
    program = largest_program(traces)
    start, end = _counted_span(program, skip)
    speeds = choose_speeds(program, bus_speed, disk_speed)
    question = Question(start, end, tolerance, device_budgets, host_budgets)
    with replayer_for(program, speeds, [start, end]) as replayer:
        advice = advise(replayer, program.peak, question)
    notes = _about_the_run(traces, program) + _about_the_kernels(program, speeds)
    return Findings(program, speeds, replayer.own_memory, advice, notes)


def largest_program(traces: list[Trace]) -> Program:
    """What the process that allocated the most did on the GPU where it did so."""
    uses = [(size, each, gpu) for each in traces for gpu, size in gpu_use(each).items()]
    _, largest, gpu = max(uses, key=lambda use: use[0], default=(0, traces[0], 0))
    program = read_program(largest, gpu)
    if not program.peak:
        raise TraceError(
            largest.path, "has no GPU allocation of 2 MiB or more, so there is nothing to tune"
        )
    return program


def _counted_span(program: Program, skip: float) -> tuple[int, int]:
    """From the first GPU work to the last: imports and exit would make any loss look small."""
    work = [call.time for call in program.calls if isinstance(call, Launch | Copy)]
    if not work:
        raise TraceError(program.trace.path, "has no GPU work, so there is nothing to tune")
    wait = (call.time for call in program.calls if isinstance(call, Wait) and call.time > work[-1])
    end = min(next(wait, work[-1]) + 1, program.end)
    if skip * 1e9 >= work[-1]:
        raise SettingError(
            f"--skip {skip:g} leaves nothing: the GPU work ends at {work[-1] / 1e9:.3g} s"
        )
    return max(int(skip * 1e9), work[0]), end


def _about_the_run(traces: list[Trace], program: Program) -> list[str]:
    own, notes = program.trace, []
    if (users := sum(bool(gpu_use(each)) for each in traces)) > 1:
        notes.append(
            f"{users} processes used a GPU. This is for the largest, {own.header.pid}, as if it "
            f"had the bus and the disk to itself. Each has its own file beside "
            f"{printable(traces[0].path.name)}."
        )
    if len(gpus := gpu_use(own)) > 1:
        notes.append(
            f"The process used {len(gpus)} GPUs. This is for GPU {program.device}, where it "
            "allocated the most; the others' data would need host memory too."
        )
    if program.cut_by:
        notes.append(
            f"Only the first {program.end / 1e9:.3g} s of {own.duration_ns / 1e9:.3g} s are "
            f"replayed: {program.cut_by}. The rest may need more memory."
        )
    last = own.samples[-1].tiers
    if last.arrays_stalled_ns > _NOTABLE_SHARE * own.duration_ns:
        needed = max(sample.tiers.budget_to_hold_all for sample in own.samples)
        notes.append(
            f"It waited {last.arrays_stalled_ns / 1e9:.3g} s for host arrays, which these times "
            f"take as given. A host budget of {format_size(needed)} would have held everything."
        )
    notes += about_the_ending(own)
    if any(message.level == "out_of_memory" for message in own.messages):
        notes.append("The process ran out of memory. What it was refused is not replayed.")
    return notes


def about_the_ending(trace: Trace) -> Iterator[str]:
    if trace.running:
        yield "The process is still running, and may yet need more memory."
    elif not trace.ended:
        yield "The process did not end normally, so the trace may lack its largest part."


def _about_the_kernels(program: Program, speeds: Speeds) -> list[str]:
    costs = KernelCosts(program, speeds)
    total = guessed = 0
    for call in program.calls:
        if isinstance(call, Launch):
            total += (time := costs.time(call.kernel, call.operands))
            guessed += 0 if costs.is_timed(call.kernel) else time
    if not total:
        return ["The trace has no kernel launches: only allocations and copies are replayed."]
    if guessed > _NOTABLE_SHARE * total:
        return [
            f"{guessed / total:.0%} of the kernels' time is estimated from the sizes of their "
            "operands, since they were never timed with all their data on the GPU. A trace of a "
            "run that fits predicts better."
        ]
    return []
