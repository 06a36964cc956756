"""Tiles PyTorch's CPU tensors.

A model of the hook checks every kernel call: its tensors must be declared, and must fit.
"""

import contextlib

import torch

from oversub.frameworks.torch.dispatch import Interceptor, prepare_for_interception
from oversub.frameworks.torch.tiler import TorchTiler
from oversub.outofcore.call import Call


@contextlib.contextmanager
def intercepting(tiler):
    prepare_for_interception()
    interceptor = Interceptor(tiler)
    interceptor.register()
    try:
        yield tiler
    finally:
        interceptor.unregister()


class CpuTiler(TorchTiler):
    def __init__(self, pager):
        super().__init__(pager, "cpu")
        self.on = False

    @contextlib.contextmanager
    def switched_on(self):
        self.on = True
        try:
            yield
        finally:
            self.on = False

    def handle(self, call, rule):
        return super().handle(call, rule) if self.on else call()

    def random_threads(self, device):
        return 16

    def launch(self, call, arrays=None):
        def checked(*args, **kwargs):
            result = call.function(*args, **kwargs)
            self.check(self.views_of(args, kwargs, result))
            return result

        return super().launch(Call(call.name, checked, call.args, call.kwargs), arrays)

    def views_of(self, args, kwargs, result=None):
        return self._views(Call("", None, (*args, result), kwargs).arrays(torch.Tensor))

    def check(self, used):
        thread = self.pager.thread
        named = []
        for view in used:
            start, size = view.block
            declared = [r for r in thread.declared if start <= r[0] < start + size]
            named += declared or [view.block]
            for first, length in view.ranges(self.pager.granule) if declared else []:
                assert any(a <= first and first + length <= a + n for a, n in declared), "a fault"
        if (need := self.pager.footprint(named)) > self.pager.capacity():
            assert thread.guarded
            thread.cancelled = need
