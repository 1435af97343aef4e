"""The status page, in headless Chromium."""

import json
import shutil

import pytest
from chained import CHAIN, ENV, Chained
from large import large_overview
from playwright.sync_api import expect, sync_playwright
from processes import LIMIT_S, operate, start_ttp

from ttp.page import render

pytestmark = pytest.mark.xdist_group("page")
HOSTILE = "</pre></script><img src=x onerror=\"document.title='run'\"> {{ 7 * 7 }}"
expect.set_options(timeout=LIMIT_S * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """It must make no error, and ask for nothing but itself."""
    tab, errors, visited, asked = browser.new_page(), [], set(), set()
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", lambda message: errors.extend([message.text] * ("Content Security" in message.text)))
    tab.on("request", lambda request: (visited if request.is_navigation_request() else asked).add(request.url))
    yield tab
    tab.close()
    assert (errors, asked - visited) == ([], set())


def test_the_page_follows_a_job_through_its_faults_and_is_written_afterwards(tmp_path, page):
    job = Chained(tmp_path)
    job.size = 3
    with start_ttp(tmp_path, "--hang-timeout=1", CHAIN, ranks=3, env=ENV) as launcher:
        job.wait_for_steps()
        page.goto(f"http://{json.loads(job.run_dir.holder.read_text())['page']}/")
        expect(page.locator("h2 .legend")).to_contain_text("3 training")
        job.fail(2, HOSTILE)
        first = page.locator("#incident-1")
        expect(first.locator("summary")).to_contain_text(f"rank 2 raised StateLost: {HOSTILE}")
        expect(first.locator("pre")).to_contain_text("chain.py")
        expect(first.locator("dd").first).to_have_text("rank 2")
        expect(first.locator("p.legend")).to_contain_text("restore")
        first.locator("summary").click()
        page.locator("#finder").fill("1")

        job.block("rebuild")
        job.fail(1, "hang")
        expect(page.locator("#detail")).to_contain_text("incident 2 is in its restore phase: rank 1 hung")
        job.unblock("rebuild")
        expect(page.locator("#incident-2 pre")).to_contain_text("Event().wait()")
        expect(page.locator("#incident-2 p.legend")).to_contain_text("undetected")
        expect(page.locator("#chart .mark")).to_have_count(2)
        assert (first.get_attribute("open"), page.locator("#finder").input_value()) == (None, "1")
        page.locator("#chart .mark circle").first.dispatch_event("click")
        expect(first.locator("pre")).to_be_visible()
        assert (page.title(), page.locator("img").count()) == ("ttp: chain.py", 0)
        job.finish(launcher)
    expect(page.locator("#offline")).to_be_visible()
    assert operate(tmp_path, "report").returncode == 0
    page.goto((job.run_dir.path / "report.html").as_uri())
    expect(page.locator("header .pill")).to_have_text("ended")
    expect(page.locator("#incident-1 summary")).to_contain_text(HOSTILE)
    expect(page.locator(".tile .value").first).to_have_text(f"{job.commits()[-1][0]:,}")


def test_one_rank_can_be_found_among_16384(tmp_path, page):
    (tmp_path / "page.html").write_bytes(render(large_overview(16_384, lost=[9000]), live=False))
    page.goto((tmp_path / "page.html").as_uri())
    assert page.locator("*").count() < 300
    expect(page.locator("table")).to_contain_text("9000")
    box = page.locator("#grid").bounding_box()
    assert box["height"] < page.viewport_size["height"] / 2
    page.locator("#grid").hover(position={"x": box["width"] * 40.5 / 256, "y": box["height"] * 35.5 / 64})
    expect(page.locator("#finder")).to_have_value("9000")
    expect(page.locator("#found")).to_have_text("awaited, on gpu-1125")
    page.locator("#finder").fill("16383")
    expect(page.locator("#found")).to_have_text("ready, on gpu-2047")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
