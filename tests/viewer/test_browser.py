"""Each view in real Chromium, reached by its links."""

from pathlib import Path

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from shellcamp.store.checkpoints import StageStore
from tests.support.processes import cli
from tests.support.services import need
from tests.support.viewer import MARKUP, ODD_TASK, rollout, viewing, write_everything, write_run

pytestmark = [pytest.mark.heavy, pytest.mark.asyncio(loop_scope="module")]
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_everything(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def url(root):
    with viewing(root) as address:
        yield address


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab():
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=need("chromium-headless-shell"), args=FLAGS)
        yield await browser.new_page(viewport={"width": 390, "height": 800})
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def page(tab):
    """No page may break its own policy, fail in its script or ask for anything from elsewhere."""
    faults, asked = [], []
    listeners = {
        "console": lambda message: faults.append(message.text),
        "pageerror": lambda error: faults.append(error),
        "request": lambda request: asked.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    await tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults
    assert all(each.startswith(("http://127.0.0.1:", "file:")) for each in asked)


async def shows(page, *texts):
    """Also that the page fits a phone, and that none of it is a fault."""
    for text in texts:
        await expect(page.locator("main:visible")).to_contain_text(text, use_inner_text=True)
    assert await page.evaluate("document.documentElement.scrollWidth") <= 390
    assert not await page.locator(".notice.bad:visible").count()


async def follow(page, text):
    await page.locator("a:visible", has_text=text).first.click()


async def test_from_the_list_to_a_run_its_gate_and_two_checkpoints_on_a_task(page, url):
    await page.goto(url)
    await shows(page, "deep/down/campaign", "jobs/night", "tasks/.audit", "0.720", "proxy")
    await expect(page.locator("tr", has_text="night")).to_contain_text("errors as zero; 0.500 without")
    await follow(page, "first")
    await shows(page, "0.160", "+0.560", "pass", "the tasks are made up", "Groups without signal", "3/9")
    assert await page.locator("figure", has_text="training reward").locator("circle").count() == 3
    assert await page.locator("figure", has_text="Gradient norm").locator("circle.gap").count() == 1
    await follow(page, "+0.560")
    await shows(page, "base against rl", "Better on 14, worse on 0", "By family")
    await follow(page, "files/5")
    await expect(page.locator(".column")).to_have_count(4)
    before, after, *_ = await page.locator(".column").all()
    assert "Done, for False" in await before.inner_text() and "Done, for True" in await after.inner_text()
    assert (await before.bounding_box())["y"] == (await after.bounding_box())["y"]


async def test_an_evaluation_by_family_and_task_with_its_errors(page, url):
    await page.goto(f"{url}?at=first/eval/rl")
    await shows(page, "proxy", "0.720", "With errors as zero", "0.700", "the host is full")
    row = page.locator("tr", has_text="git/0")
    assert (await row.inner_text()).split() == ["git/0", "1.000", "0.207", "to", "1.000", "1/2", "1"]
    await page.locator("td a", has_text="files").first.click()
    await shows(page, "Only family files")
    await expect(row).to_have_count(0)
    await follow(page, ODD_TASK)
    await shows(page, ODD_TASK, "Attempt 1")


async def test_filters_have_an_address_of_their_own(page, url):
    await page.goto(f"{url}rollouts?at=first/eval/rl")
    await page.select_option("[name=reward]", "failed")
    await page.select_option("[name=stop]", "max_turns")
    await page.fill("[name=text]", 'notes "GRÖßE" of git')
    await page.click("button")
    await shows(page, "6 found in rollouts 1 to 14 of 14")
    await page.goto(page.url)
    await expect(page.locator("mark")).to_have_text(['Notes "Größe" of git'] * 6)
    await expect(page.locator("[name=reward]")).to_have_value("failed")


async def test_a_group_side_by_side_and_a_transcript_whose_text_stays_text(page, url):
    await page.goto(f"{url}?at=first/rl")
    await page.locator("tr", has_text="git/1").locator("a").click()
    await expect(page.locator(".column header .badge")).to_have_text(["1", "0", "0.5", "error"])
    for width in (1200, 390):
        await page.set_viewport_size({"width": width, "height": 800})
        assert len({(await each.bounding_box())["y"] for each in await page.locator(".column").all()}) == 1
    await follow(page, "Attempt 0")
    await shows(
        page, "Its group", "Look first.", "ls /app", "bash failed", "Branches from turn 1", "cut short"
    )
    await shows(page, "3 tests ran", "does not apply", "It listed /app.", "1.125")
    await shows(page, MARKUP + r"\x1b[31mred\x1b]0;title\x07 \u202egpj.exe")
    assert await page.title() == "git/1 - shellcamp"
    assert not await page.locator("main img, main script").count()


async def test_a_campaign_leads_to_its_gates_and_runs(page, url):
    await page.goto(f"{url}?at=deep/down/campaign")
    await shows(
        page, "above 40", "The goal is not met", "proxy", "Rent one", "RL helps here.", "rl.steps = 9"
    )
    await shows(page, "trial 2: rl (3 of 9)")
    await follow(page, "+0.560")
    await shows(page, "dev against rl")
    await page.go_back()
    await follow(page, "Trial 1")
    await shows(page, "Development tasks", "RL training reward")


async def test_a_harbor_job_and_its_trial(page, url):
    await page.goto(f"{url}?at=jobs/night")
    await shows(page, "chores@1, errors as zero", "0.250", "no verdict", "ApiError", "no credit", "proxy")
    await follow(page, "chess")
    await follow(page, "Attempt 0")
    await shows(page, "Grading", "stockfish --best", "e2e4", "test_move PASSED")


async def test_audit_findings(page, url):
    await page.goto(f"{url}?at=tasks/.audit")
    await shows(page, "needs repair", "weak_tests: an empty file passes", "sound")
    await follow(page, "weak")
    await page.locator("summary", has_text="an empty file").click()
    await shows(page, ": > /app/done", "1 check passed", "(oracle), 2 times")


async def test_curves_and_counts_follow_a_running_run(page):
    write_run(Path("run"))
    with viewing("run") as url:
        await page.goto(url)
        await page.click("summary")
        stage = StageStore(Path("run/rl"))
        stage.rollouts.put(rollout("git/4", 1, 0, 4))
        stage.log({"step": 4, "reward": 0.9, "pass_rate": 0.9})
        dots = page.locator("figure", has_text="training reward").locator("circle")
        await expect(dots).to_have_count(4, timeout=30_000)
        await expect(page.locator("td a[href^='/rollouts']")).to_have_text("13")
        await shows(page, "4/9", "eval.attempts")
        await page.goto("about:blank")


async def test_the_single_file_works_without_a_server(page, root):
    done = cli("report", root / "first", "--html", "a report.html")
    assert done.returncode == 0 and "Label: proxy" in done.stdout
    await page.goto(Path("a report.html").resolve().as_uri())
    await shows(page, "Held-out tasks", "proxy", "RL training reward")
    await follow(page, "12")
    await follow(page, "git/1")
    await shows(page, MARKUP, "Paid in training")
    assert not await page.locator("script, form, img, a[href]:not([href^='#'])").count()
