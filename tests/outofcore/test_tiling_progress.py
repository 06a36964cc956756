"""What a long operation shows on a terminal."""

import contextlib
import functools
import os
import pty
from unittest import mock

import numpy as np
import pytest
from support import paging
from support.model_pager import ModelPager
from support.numpy_tiler import NumpyTiler

import oversub
from oversub.outofcore.call import Call
from oversub.outofcore.progress import Progress

ERASE = "\r\x1b[K"


def shown(seconds_per_tile, passes=1, open_pair=pty.openpty, fails=False):
    """The lines that an operation of 20 tiles a pass writes to stderr."""
    now = [0.0]

    def rule(tiler, call):
        for _ in range(passes):
            for (cut,) in tiler.tiles((20,), (1,), call.args, in_order=True):
                for _ in tiler.tiles((2,), (1,), call.args):
                    now[0] += seconds_per_tile / 2
                if fails and cut.start == 5:
                    raise KeyboardInterrupt

    reader, writer = open_pair()
    clocked = functools.partial(Progress, clock=lambda: now[0])
    with (
        open(writer, "w") as stderr,
        contextlib.redirect_stderr(stderr),
        mock.patch("oversub.outofcore.tiler.Progress", clocked),
    ):
        with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
            NumpyTiler(ModelPager()).handle(Call("sort", None, (np.zeros(20),)), rule)
        print("end", end="", file=stderr, flush=True)
        text = ""
        while not text.endswith("end"):
            text += os.read(reader, 4096).decode()
    os.close(reader)
    return text.removesuffix("end").split(ERASE)[1:]


def test_a_long_operation_shows_itself_early_and_leaves_a_clean_line():
    lines = shown(1)
    assert lines[0] == "oversub: sort: 5%, about 19 s left"
    assert lines[-2:] == ["oversub: sort: 100%, about 0 s left", ""] and len(lines) == 21


def test_short_passes_count_together():
    assert shown(0.3) == []
    assert shown(0.3, passes=2)[0] == "oversub: sort, pass 2: 5%, about 6 s left"


def test_an_interrupted_operation_leaves_a_clean_line():
    assert shown(1, fails=True)[-2:] == ["oversub: sort: 25%, about 15 s left", ""]


def test_nothing_goes_to_a_pipe():
    assert shown(1, open_pair=os.pipe) == []


def test_quiet_hides_it():
    with mock.patch.object(Progress, "quiet", True):
        assert shown(1) == []


def follow_the_setting(cuda):
    paging.start(device="32M", quiet=True)
    assert Progress.quiet
    oversub.start(quiet=False)
    assert not Progress.quiet


def test_the_setting_reaches_it(run):
    run(follow_the_setting)
