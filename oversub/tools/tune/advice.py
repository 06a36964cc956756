"""Chooses what to replay, and what to recommend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from oversub.config.sizes import MIB
from oversub.tools.tune.replay import Choice, Prediction, Progress, Replayer

SMALLEST_DEVICE_BUDGET = 16 * MIB
_DEVICE_SHARES = (7 / 8, 3 / 4, 1 / 2, 3 / 8, 1 / 4, 1 / 8, 1 / 16)
_HOST_SHARES = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)
# The pager's own buffers, and the driver's small allocations.
_DEVICE_MARGIN = 8 * MIB
# The program's own memory was only sampled, and the pager brings threads and a compiler.
_HOST_MARGIN = 192 * MIB
_CHUNK_SIZES = range(2 * MIB, 257 * MIB, 2 * MIB)
# A setting must gain this share of the time: less could be the model's error.
LEAST_GAIN = 0.1


@dataclass(frozen=True)
class Question:
    start: int
    end: int
    """The part of the trace whose time counts."""
    tolerance: float
    device_budgets: Sequence[int] = ()
    host_budgets: Sequence[int] = ()


@dataclass(frozen=True)
class Advice:
    question: Question
    roomy: Prediction
    """With all the data on the GPU."""
    by_device_budget: list[Prediction]
    by_host_budget: list[Prediction]
    by_setting: list[Prediction]
    recommended: Prediction | None
    """None if no budget that was asked about has a prediction."""

    def totals(self, prediction: Prediction) -> Progress:
        return prediction.between(self.question.start, self.question.end)

    def slowdown(self, prediction: Prediction) -> float:
        return self.totals(prediction).seconds / max(self.totals(self.roomy).seconds, 1e-9)


def advise(replayer: Replayer, peak: int, question: Question) -> Advice:
    return _Search(replayer, peak, question).run()


class _Search:
    def __init__(self, replayer: Replayer, peak: int, question: Question) -> None:
        self._replayer = replayer
        self._peak = peak
        self._question = question

    def run(self) -> Advice:
        question = self._question
        roomy = Choice(max(_rounded_up(self._peak + _DEVICE_MARGIN), SMALLEST_DEVICE_BUDGET))
        budgets = question.device_budgets or self._device_candidates(roomy.device_budget)
        host_budget = max(question.host_budgets, default=None)
        choices = [Choice(budget, host_budget) for budget in sorted(set(budgets), reverse=True)]
        all_on_gpu, *devices = self._replayer.predict([roomy, *choices])
        allowed = min(map(self._seconds, devices)) * (1 + question.tolerance)
        if not (best := self._smallest(devices, allowed)):
            return Advice(question, all_on_gpu, devices, [], [], None)
        if not question.device_budgets and best is not devices[-1]:
            devices = self._with_midpoint(devices, devices.index(best))
            best = self._smallest(devices, allowed) or best

        budgets = question.host_budgets or self._host_candidates(best)
        hosts = self._replayer.predict(
            [replace(best.choice, host_budget=each) for each in sorted(set(budgets), reverse=True)]
        )
        best = self._smallest(hosts, allowed) or min(hosts, key=self._seconds)
        if best.refusal:
            return Advice(question, all_on_gpu, devices, hosts, [], None)

        settings = self._replayer.predict(self._other_settings(best))
        fastest = min([best, *settings], key=self._seconds)
        gains = self._seconds(fastest) < self._seconds(best) * (1 - LEAST_GAIN)
        rows = [best, *settings] if settings else []
        return Advice(question, all_on_gpu, devices, hosts, rows, fastest if gains else best)

    def _seconds(self, prediction: Prediction) -> float:
        if prediction.refusal:
            return float("inf")
        return prediction.between(self._question.start, self._question.end).seconds

    def _smallest(self, descending: list[Prediction], allowed: float) -> Prediction | None:
        """It stops at a budget that is too slow: a dip beyond a cliff is no safe place."""
        found = None
        for prediction in descending:
            if not prediction.refusal and self._seconds(prediction) <= allowed:
                found = prediction
            elif found:
                break
        return found

    def _device_candidates(self, roomy: int) -> list[int]:
        smaller = (_rounded_down(int(roomy * share)) for share in _DEVICE_SHARES)
        return [roomy, *(budget for budget in smaller if budget >= SMALLEST_DEVICE_BUDGET)]

    def _with_midpoint(self, rows: list[Prediction], above: int) -> list[Prediction]:
        larger, smaller = rows[above].choice, rows[above + 1].choice
        middle = _rounded_up((larger.device_budget + smaller.device_budget) // 2)
        if middle >= larger.device_budget:
            return rows
        added = self._replayer.predict([replace(larger, device_budget=middle)])
        return [*rows[: above + 1], *added, *rows[above + 1 :]]

    def _host_candidates(self, ample: Prediction) -> list[int]:
        """With room for all that it would like there, and for what overflows the GPU, and less."""
        overflow = max(self._peak - ample.choice.device_budget, 0)
        in_transit = 4 * ample.chunk_size
        rooms = [ample.host_chunks]
        if ample.host_chunks > in_transit:
            rooms += [int(overflow * share) + in_transit for share in _HOST_SHARES]
        own = self._replayer.own_memory + _HOST_MARGIN
        return [_rounded_up((own + min(room, ample.host_chunks)) * 21 // 20) for room in rooms]

    def _other_settings(self, usual: Prediction) -> list[Choice]:
        totals = usual.between(self._question.start, self._question.end)
        if not (totals.to_device or totals.to_host or totals.over_the_bus):
            return []
        choice = usual.choice
        sizes = [usual.chunk_size // 2, usual.chunk_size * 2]
        return [
            *(
                replace(choice, chunk_size=size)
                for size in sizes
                if size in _CHUNK_SIZES and size <= choice.device_budget // 8
            ),
            replace(choice, prefetch=False),
            replace(choice, placement="static"),
        ]


def _rounded_up(size: int) -> int:
    unit = max(1 << size.bit_length() >> 5, 2 * MIB)
    return -(-size // unit) * unit


def _rounded_down(size: int) -> int:
    unit = max(1 << size.bit_length() >> 3, 2 * MIB)
    return size // unit * unit
