"""The page, in headless Chromium with no network."""

import pytest
from scripted import Script, paging_job, stepping_job, thrashing_job

from oversub.tools import trace
from oversub.tools.report import document, page

webdriver = pytest.importorskip("selenium.webdriver")

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!--${content}$script"


@pytest.fixture
def show(open_page, tmp_path):
    def show(first, *others, **screen):
        for other in others:
            other.write(tmp_path / f"job.trace.{other.pid}")
        traces = trace.read_run(first.write(tmp_path / "job.trace"))
        content = document.build(traces, most=document.FOR_A_PAGE)
        (tmp_path / "job.html").write_text(page.render(content), encoding="utf-8")
        return open_page(tmp_path / "job.html", **screen)

    return show


def test_it_shows_every_part_and_loads_nothing(show):
    shown = show(paging_job())
    assert shown.texts("#timeline h3") == ["GPU", "RAM", "Swap", "Spill", "Bus", "Disk", "Stalls"]
    assert shown.texts(".figure") == [
        *("2.00 GiB", "3.00 GiB", "25 MiB", "1.56 GiB", "146.48 GiB", "1.56 GiB", "2.5 s")
    ]
    assert shown.texts("#holders .name") == ["train.py:12", "train.py:31", "train.py:27"]
    assert shown.texts("#left .name") == ["train.py:12", "train.py:31", "train.py:40"]
    assert shown.texts("#breakdown .badge") == ["estimated"]
    assert shown.texts("#findings h3")[0] == "Memory ran out at train.py:31, after 10.0 s"
    shown.find("#holders .controls button:last-child").click()
    assert shown.texts("#holders .name") == ["train.py:40"]
    assert shown.evaluate("performance.getEntriesByType('resource').length") == 0


def test_hovering_reads_values_and_dragging_zooms_every_chart(show):
    shown = show(paging_job())
    chart, pointer = shown.find("#timeline .chart"), webdriver.ActionChains(shown.browser, 0)
    whole = shown.texts("#holders .chart text")
    assert shown.texts("#timeline .key b")[3] == "2.00 GiB"

    pointer.move_to_element_with_offset(chart, -240, 0).perform()
    seconds = float(shown.find(".status").text.split()[1])
    assert 2 < seconds < 3
    gpu_data = shown.texts("#timeline .key b")[3]
    assert gpu_data.endswith("MiB") and abs(int(gpu_data.split()[0]) - 400 * seconds) <= 8

    pointer.click_and_hold().move_by_offset(100, 0).release().perform()
    ticks = [text for text in shown.texts("#holders .chart text") if text.endswith(" s")]
    assert len(ticks) > 3 and all(2 < float(text.split()[0]) < 4 for text in ticks)
    shown.find(".reset").click()
    assert shown.texts("#holders .chart text") == whole
    chart.send_keys("+")
    assert shown.texts("#holders .chart text") != whole


def test_the_busy_shares_follow_the_zoom(show):
    shown = show(stepping_job())
    assert shown.texts("#activity h3") == [
        *("GPU (estimated)", "Bus to GPU", "Bus to RAM", "Remapping", "Pinning", "Waiting for")
    ]
    shares = "#activity td:nth-child(3)"
    assert shown.texts(shares) == ["30%", "40%", "20%", "10%", "5%", "40%", "8%", "2%"]
    shown.find("#activity .chart").send_keys("+" * 6)  # to 80 ms, which is less than a step
    assert shown.texts(shares)[:2] != ["30%", "40%"]


def test_names_stay_text(show):
    name = MARKUP.encode() + b"\xff\xfe"
    shown = show(paging_job(name, command=name), paging_job(name, pid=101, command=name))
    spelled = MARKUP + "\\xff\\xfe"
    for part in ("#findings", "#holders", "#left", "#breakdown", "#messages"):
        assert spelled in shown.texts(part)[0]
    assert shown.texts("img") == [] and len(shown.texts("script")) == 2
    assert shown.browser.title.startswith("oversub report: ")


def test_each_process_has_a_view(show):
    shown = show(paging_job(), Script(pid=101, command="python\0worker.py"))
    assert shown.texts("option") == ["All 2 processes", "Process 100", "Process 101"]
    shown.find("#processes tbody tr:last-child button").click()
    assert shown.texts("h1") == ["python worker.py"]
    assert shown.texts("#findings h3") == ["Nothing was paged out"]
    shown.find("option").click()
    assert len(shown.texts("#processes")) == 1


def test_it_fits_a_phone_and_follows_its_theme(show):
    shown = show(paging_job("x" * 300 + ".py", command="y" * 500), width=360, scheme="dark")
    assert shown.evaluate("document.documentElement.scrollWidth") <= 360
    background = "getComputedStyle(document.body).backgroundColor"
    assert shown.evaluate(background) == "rgb(15, 18, 24)"
    shown.find(".theme").click()
    assert shown.evaluate(background) == "rgb(245, 246, 248)"


def test_the_traffic_of_host_arrays_and_the_waiting_for_them_are_shown(show):
    shown = show(thrashing_job())
    assert shown.tiles() == {
        "RAM peak": "100 MiB",
        "Spill peak": "1.00 GiB",
        "Read from disk": "19.53 GiB",
        "Stalled": "8.0 s",
    }
    assert shown.texts("#timeline h3") == ["RAM", "Spill", "Disk", "Stalls"]
    assert shown.texts("#timeline .panel .key")[-3:] == [
        *("read1.95 GiB/s", "written100 MiB/s", "waiting for host arrays80%")
    ]


@pytest.mark.parametrize("width", [360, 1200])
def test_the_way_back_from_a_zoom_is_on_the_screen_wherever_the_page_is(show, width):
    shown = show(paging_job(), width=width, height=500)
    assert not shown.find(".reset").is_displayed()
    for way_back in ("click", "key"):
        shown.find("#holders .chart").send_keys("=")
        assert shown.texts(".zoom span") == ["2.50 s to 7.50 s"]
        for place in (0, 10_000):
            shown.evaluate(f"scrollTo(0, {place})")
            box = shown.evaluate("document.querySelector('.reset').getBoundingClientRect()")
            assert (
                0 <= box["top"] < box["bottom"] <= 500 and 0 <= box["left"] < box["right"] <= width
            )
        if way_back == "click":
            shown.find(".reset").click()
        else:
            shown.find(".theme").send_keys(webdriver.Keys.ESCAPE)
        assert not shown.find(".reset").is_displayed()
