"""The Dask plugin on real clusters. Each lives in a child process, as a user's script would."""

import functools
import os
import signal
import subprocess
import sys
import textwrap
import warnings

import pytest

pytest.importorskip("distributed")

import dask
import dask.array as da
from clusters import (
    MIB,
    ask,
    block,
    bounds,
    dask_worker,
    local_client,
    nannies_kill,
    pauses,
    wait_until,
)
from distributed import wait
from support.outside import Watch

from oversub import OversubError, SettingError
from oversub.dask import Plugin

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def play(run, tmp_path):
    """Runs a function in a child, with no GPU and with budgets that no other test can meet."""
    variables = {"OVERSUB_SHARED_DIR": tmp_path, "CUDA_VISIBLE_DEVICES": ""}
    return functools.partial(run, driver="real", env=variables, timeout=280)


def four_times_the_budget():
    budget, side = 512 * MIB, 2**14
    # Left to itself, Dask would spill, pause and kill these workers.
    with local_client(3, memory_limit="150MiB") as client:
        client.register_plugin(Plugin(host_budget=budget))
        pids = ask(client, "pid")
        with Watch(lambda: pids) as watch:
            rows = da.arange(side, chunks=2048)
            x = (rows[:, None] * side + rows[None, :]).persist()
            wait(x)
            assert x.nbytes == 4 * budget
            assert x.sum().compute() == x.size * (x.size - 1) // 2
            # Blocks cross between workers.
            skew = (rows[:, None] - rows[None, :]) * (side - 1)
            read_before = sum(ask(client, "read"))
            assert (x - x.T == skew)[:2048].all().compute()
            # With no transpose it is about the size of x, and with thrashing over 100 times that.
            assert 0 < sum(ask(client, "read")) - read_before < 8 * x.nbytes
            assert sum(ask(client, "sent"))
        assert budget / 2 < watch.peak < 1.05 * budget
        assert max(ask(client, "peak")) < 1.05 * budget
        assert min(ask(client, "spilled")) > 2.5 * budget
        assert len(set(ask(client, "budget"))) == 1
        assert ask(client, "dask_spilled") == [0, 0, 0]
        assert not pauses(client)
        assert ask(client, "pid") == pids


def test_data_of_four_times_the_budget_on_three_workers(play):
    play(four_times_the_budget)


def life_of_a_cluster():
    with local_client(1, memory_limit="200MiB") as client:
        environment = subprocess.check_output("env")
        client.register_plugin(Plugin(host_budget="400M", spill_budget="2G"))
        [pid], [budget] = ask(client, "pid"), ask(client, "budget")
        assert subprocess.check_output("env") == environment
        assert ask(client, "preload") == [None]

        # One task's inputs may pass Dask's limit.
        blocks = client.scatter([block(i) for i in range(8)])
        assert client.submit(bounds, *blocks).result() == [(i, i) for i in range(8)]

        with warnings.catch_warnings():
            warnings.simplefilter("error")
            client.register_plugin(Plugin(host_budget="500M"))
        with pytest.raises(OversubError, match="too small"):
            client.register_plugin(Plugin(host_budget="2M"))
        assert (ask(client, "pid"), ask(client, "limit")) == ([pid], [500 * MIB])
        assert client.submit(bounds, blocks[3]).result() == [(3, 3)]
        del blocks

        os.kill(pid, signal.SIGKILL)
        client.cluster.scale(2)
        wait_until(lambda: sum(worker_pid != pid for worker_pid in pids_seen(client)) == 2)
        assert ask(client, "budget") == [budget, budget]
        assert ask(client, "limit") == [500 * MIB, 500 * MIB]
        assert ask(client, "dask_spills") == nannies_kill(client) == [False, False]
        assert client.submit(spill_limit).result() == 2048 * MIB

        client.unregister_scheduler_plugin("oversub")
        assert ask(client, "dask_spills") == nannies_kill(client) == [False, False]
        client.restart(timeout=120)
        assert ask(client, "limit") == [0, 0]
        assert ask(client, "dask_spills") == nannies_kill(client) == [True, True]


def pids_seen(client):
    return [worker.pid for worker in list(client.cluster.scheduler.workers.values())]


def spill_limit():
    import oversub

    return oversub.stats().spill.limit


def test_registering_twice_a_killed_worker_a_late_one_and_removal(play):
    play(life_of_a_cluster)


def adaptive_targets():
    with local_client(2, memory_limit="200MiB") as client:
        client.register_plugin(Plugin(host_budget="1G"))

        def target():
            return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.adaptive_target())

        blocks = client.scatter([block(i) for i in range(8)])
        assert target() == 4
        del blocks[1:]
        wait_until(lambda: len(client.who_has()) == 1)
        assert target() == 1


def test_adaptive_scaling_still_grows_and_shrinks_with_the_data(play):
    play(adaptive_targets)


def refusals():
    with local_client(1) as client:
        data = client.scatter(block(7, mib=1))
        pids = ask(client, "pid")

        def refused(message, **settings):
            with pytest.raises(OversubError, match=message):
                client.register_plugin(Plugin(**settings))
            assert ask(client, "dask_spills") == nannies_kill(client) == [True]
            scheduler = client.cluster.scheduler
            parts = [*scheduler.plugins, *scheduler.worker_plugins, *scheduler.nanny_plugins]
            assert "oversub" not in parts

        refused(r"tcp://127.0.0.1:\d+: it holds data.*before any work")
        refused("spill folder '/dev/null' .*", spill_dir="/dev/null")
        refused("observe applies no budget", observe=True)
        assert client.submit(bounds, data).result() == [(7, 7)]
        del data
        wait_until(
            lambda: not client.run(lambda dask_worker: len(dask_worker.state.tasks)).popitem()[1]
        )

        with dask.config.set({"distributed.worker.multiprocessing-method": "fork"}):
            refused("made by fork")
        assert ask(client, "pid") == pids
        refused("host budget of .* is too small", host_budget="2M")


def test_a_refusal_loses_nothing_and_leaves_dask_in_charge(play):
    play(refusals)


def workers_without_nannies():
    with local_client(0) as client:
        with dask_worker(client, "--no-nanny"):
            client.wait_for_workers(1)
            with pytest.raises(OversubError, match=r"no nanny.*oversub run"):
                client.register_plugin(Plugin())
        wait_until(lambda: not pids_seen(client))

        client.register_plugin(Plugin())
        with (
            pytest.warns(UserWarning, match="is closing: it was started without oversub") as heard,
            dask_worker(client, "--no-nanny") as late,
        ):
            late.wait(60)
            wait_until(lambda: len(heard))
        client.unregister_worker_plugin("oversub")
        assert "oversub" not in client.cluster.scheduler.plugins


def test_a_worker_that_cannot_comply_is_refused_or_closed(play):
    play(workers_without_nannies)


def workers_under_oversub_run():
    launcher = ["run", "--host-budget", "600M"]
    with (
        local_client(0) as client,
        dask_worker(client, "--name", "a", "--memory-limit", "400MiB", launcher=launcher),
        dask_worker(client, "--name", "b", "--no-nanny", launcher=launcher),
    ):
        client.wait_for_workers(2)
        blocks = client.map(block, range(10), workers=["a"])
        wait(blocks)
        pids = ask(client, "pid")
        assert sum(ask(client, "dask_spilled"))
        assert len(set(ask(client, "budget"))) == 2

        client.register_plugin(Plugin())
        assert client.submit(bounds, *blocks, workers=["a"]).result() == [(i, i) for i in range(10)]
        assert ask(client, "pid") == pids
        assert ask(client, "dask_spilled") == [0, 0]
        assert ask(client, "limit") == [600 * MIB, 600 * MIB]
        [budget] = set(ask(client, "budget"))
        address = client.cluster.scheduler.aliases["a"]
        in_nanny = client.run(os.getenv, "_OVERSUB_BUDGET", nanny=True, workers=[address])
        assert in_nanny == {address: budget}


def test_separate_launches_join_one_budget_and_keep_their_data(play):
    play(workers_under_oversub_run)


SCRIPT = f"""
import os, sys
sys.path.append({os.path.dirname(__file__)!r})
from clusters import MIB, ask, block, bounds, local_client, pauses, wait_until
from oversub import OversubError
from oversub.dask import Plugin
"""


def under_oversub_run(play, code):
    play([sys.executable, "-m", "oversub", "run", "-c", SCRIPT + textwrap.dedent(code)])


def test_a_script_under_oversub_run_shares_the_budget_with_its_local_cluster(play):
    code = """
        import oversub
        with local_client(1) as client:
            pids = ask(client, "pid")
            client.register_plugin(Plugin(host_budget="500M"))
            assert ask(client, "pid") == pids
            client.restart(timeout=120)
            assert ask(client, "budget") == [os.environ["_OVERSUB_BUDGET"]]
            assert ask(client, "limit") == [oversub.stats().host.limit] == [500 * MIB]
    """
    under_oversub_run(play, code)


def test_a_paused_worker_resumes_and_an_unknown_store_is_refused(play):
    code = """
        class Store(dict):
            def evict(self): ...

        with local_client(1, processes=False, data=Store) as client:
            try:
                client.register_plugin(Plugin())
                sys.exit("it was not refused")
            except OversubError as error:
                assert "its data in a Store" in str(error), error

        with local_client(2, processes=False, memory_limit="10MiB") as client:
            wait_until(lambda: len(pauses(client)) == 2)
            client.register_plugin(Plugin(host_budget="256M"))
            blocks = client.map(block, range(12))
            assert client.submit(bounds, *blocks).result(120) == [(i, i) for i in range(12)]
            assert min(ask(client, "spilled")) and ask(client, "dask_spilled") == [0, 0]
    """
    under_oversub_run(play, code)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"host_budget": "lots"}, "host_budget"), ({"host_buget": "1G"}, "did you mean host_budget")],
)
def test_a_bad_setting_is_refused_at_once(settings, message):
    with pytest.raises(SettingError, match=message):
        Plugin(**settings)


def test_without_dask_the_import_names_the_extra(run):
    code = "import sys; sys.modules['distributed'] = None; import oversub.dask"
    assert "pip install 'oversub[dask]'" in run(code, driver="real", check=False).stderr
