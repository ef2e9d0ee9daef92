"""Each view in real Chromium, reached by its links."""

import asyncio
import re
import tarfile
from pathlib import Path

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

import shellcamp
from shellcamp import Score
from shellcamp.factory.audit.command import audit
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.curriculum.generate import generate_tasks
from shellcamp.runs.outcome import read_outcome
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.documents import write_document
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, TaskEntry
from shellcamp.viewer import single_file
from tests.support.evaluation import HOST, evaluate
from tests.support.files import ROOT
from tests.support.peers import run_harbor
from tests.support.processes import cli
from tests.support.services import need
from tests.support.tasks import passes_if, write_task
from tests.support.viewer import MARKUP, ODD_TASK, rollout, viewing, write_everything, write_run

pytestmark = [pytest.mark.heavy, pytest.mark.asyncio(loop_scope="module")]
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
PATIENCE_MS = 120_000
"""Playwright would wait 5 s for what is expected and 30 s for an action, which a busy machine can exceed."""
expect.set_options(timeout=PATIENCE_MS)
CELLS_OFF_THE_SCREEN = """() => [...document.querySelectorAll("td:not(.column td)")]
    .filter((cell) => cell.checkVisibility() && cell.getBoundingClientRect().right > innerWidth)
    .map((cell) => cell.innerText)"""


def write_wide_run(folder):
    """Write a run with 30 small families, a benchmark with a floor, and three steps of two groups."""
    tasks = {f"f{n // 2:02}/{n}": TaskEntry(family=f"f{n // 2:02}", digest=str(n)) for n in range(60)}
    settings = {"eval.attempts": 1, "agent.name": "bash", "model.name": "tiny"}
    run = Manifest(kind="run", settings=settings, sets=("held_out", "quiz"))
    write_document(folder / "run.json", run.model_dump())
    for parent, benchmark, names in (("eval", None, list(tasks)), ("eval-quiz", "quiz@1", list(tasks)[:10])):
        for stage, share in (("base", 0.1), ("sft", 0.3), ("rl", 0.8)):
            place = folder / parent / stage
            entries = {name: tasks[name] for name in names}
            manifest = Manifest(kind="eval", settings=settings, tasks=entries, benchmark=benchmark)
            write_document(place / "run.json", manifest.model_dump())
            for index, name in enumerate(names):
                RolloutStore(place / "rollouts").put(rollout(name, index < share * len(names)))
            if benchmark:
                write_document(place / "floor.json", {"answer": "yes", "score": 0.2})
    stage = StageStore(folder / "rl")
    for step in (1, 2, 3):
        stage.log({"step": step, "reward": step / 4, "first_group": 2 * step - 2, "groups": 2})
    for group in range(6):
        for attempt in range(4):
            stage.rollouts.put(rollout(f"train{group}", attempt % 2, attempt, group))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = write_everything(tmp_path_factory.mktemp("runs"))
    write_wide_run(folder / "wide")
    return folder


@pytest.fixture(scope="module")
def url(root):
    with viewing(root) as address:
        yield address


async def fetch_for_the_browser(route):
    """Have Playwright make a request, and give Chromium the response unchanged.

    Chromium aborts its own requests, even on loopback, whenever an interface of the host comes or goes. Other
    tests cause that at any time, with Docker's networks.
    """
    await route.fulfill(response=await route.fetch(max_redirects=0, timeout=PATIENCE_MS))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab():
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=need("chromium-headless-shell"), args=FLAGS)
        tab = await browser.new_page(viewport={"width": 390, "height": 800})
        tab.set_default_timeout(PATIENCE_MS)
        await tab.route("http://127.0.0.1:*/**", fetch_for_the_browser)
        yield tab
        await tab.unroute_all(behavior="ignoreErrors")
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
    await page.wait_for_load_state()  # The texts may be there before the rest of the page is.
    assert await page.evaluate("document.documentElement.scrollWidth") <= 390
    assert not await page.locator(".notice.bad:visible").count()
    assert not await page.evaluate(CELLS_OFF_THE_SCREEN)


async def follow(page, text):
    await page.locator("a:visible", has_text=text).first.click()
    await page.wait_for_load_state()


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
    await page.locator("#groups tr", has_text="git/1").locator("a").click()
    await page.wait_for_load_state()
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


async def test_curves_and_counts_follow_a_running_run(page, root, url):
    write_run(root / "running")
    await page.goto(f"{url}?at=running")
    await page.click("summary")
    stage = StageStore(root / "running/rl")
    stage.rollouts.put(rollout("git/4", 1, 0, 4))
    stage.log({"step": 4, "reward": 0.9, "pass_rate": 0.9})
    dots = page.locator("figure", has_text="training reward").locator("circle")
    await expect(dots).to_have_count(4)
    await expect(page.locator("#training a[href^='/rollouts']")).to_have_text("13")
    await shows(page, "4/9", "eval.attempts")


async def test_the_single_file_works_without_a_server(page, root):
    done = cli("report", root / "first", "--html", "a report.html")
    assert done.returncode == 0 and "Label: proxy" in done.stdout
    await page.goto(Path("a report.html").resolve().as_uri())
    await shows(page, "Held-out tasks", "proxy", "RL training reward")
    await page.locator("section:visible", has_text="Training").get_by_role("link", name="12").click()
    await follow(page, "git/1")
    await shows(page, MARKUP, "Paid in training")
    assert not await page.locator("script, form, img, a[href]:not([href^='#'])").count()


async def first_cells(page, section):
    await page.wait_for_load_state()
    return await page.locator(f"{section} td:first-child").all_inner_texts()


async def is_at(page, title):
    """Check that the page has scrolled down to the section with this title."""
    await expect(page.locator("h2:visible", has_text=title)).to_be_in_viewport()
    await expect(page.locator("h1:visible")).not_to_be_in_viewport()


async def test_after_back_the_form_shows_the_filter_of_its_address(page, url):
    await page.goto(f"{url}rollouts?at=first/eval/rl")
    await page.select_option("[name=reward]", "failed")
    await page.fill("[name=task]", "git")
    await page.click("button")
    await shows(page, "6 of 50 rollouts")
    await page.go_back()
    await shows(page, "50 of 50 rollouts")
    await expect(page.locator("[name=reward]")).to_have_value("")
    await expect(page.locator("[name=task]")).to_have_value("")
    await page.go_forward()
    await expect(page.locator("[name=reward]")).to_have_value("failed")


async def test_a_live_update_keeps_a_half_chosen_filter_and_the_focus(page, root, url):
    store = RolloutStore(root / "growing/rollouts")
    store.put(rollout("older", 1, 0, 5))
    await page.goto(f"{url}rollouts?at=growing")
    await page.select_option("[name=reward]", "passed")
    await page.fill("[name=task]", "half")
    await page.get_by_role("link", name="older").focus()
    store.put(rollout("newer", 0, 0, 1))  # Its row comes first, and its stop reason is new to the form.
    await expect(page.locator(".count")).to_have_text("2 of 2 rollouts")
    await expect(page.get_by_role("link", name="older")).to_be_focused()
    await expect(page.locator("[name=reward]")).to_have_value("passed")
    await expect(page.locator("[name=task]")).to_have_value("half")
    await expect(page.locator("[name=stop] option")).to_have_text(["any", "submitted", "max_turns"])


async def test_the_single_file_spends_its_transcripts_on_the_final_failures(page, root, monkeypatch):
    limits = {"step": 3, "": 0, "rollouts": 8, "compare": 0, "group": 0, "rollout": 14}
    monkeypatch.setattr(single_file, "MAX_PAGES", single_file.MAX_PAGES | limits)
    single_file.write_report(root / "wide", Path("report.html"))
    await page.goto(Path("report.html").resolve().as_uri())
    await page.locator("[id$=held-out-tasks]").get_by_role("link", name="rl", exact=True).click()
    await shows(page, "By family", "By task")
    assert not await page.locator("nav.tabs:visible").count()
    assert not await page.locator("nav a:not([href])").count()
    await follow(page, "All rollouts")
    await shows(page, "failures first")
    await expect(page.locator("td:visible .badge")).to_have_text(["0"] * 12 + ["1"] * 38)
    linked = page.locator("tr:visible", has=page.locator("a[href]"))
    await expect(linked.locator(".badge")).to_have_text(["0"] * 12)
    await follow(page, "f29/59")
    await shows(page, "Transcript", "Done, for False")


async def test_a_tab_of_the_single_file_opens_its_section(page, root):
    single_file.write_report(root / "wide/eval/rl", Path("report.html"))
    await page.goto(Path("report.html").resolve().as_uri())
    await page.locator("[id$=by-task]:visible").get_by_role("link", name="lowest first").click()
    await is_at(page, "By task")
    assert (await first_cells(page, "[id$=by-task]:visible"))[0] == "f24/48"


async def test_a_real_transcript_has_its_malformed_turn_and_its_last_output(page, root, url, server):
    replies = [
        "```bash\nls\n```\n```bash\npwd\n```",
        "```bash\necho early\n```",
        "```bash\ncat absent\nsubmit\n```",
    ]
    server.script = [{"content": reply} for reply in replies]
    model = {"model__base_url": server.url, "model__name": "m", "agent__format": "fenced"}
    await asyncio.to_thread(evaluate, write_task("t"), "bash", root / "served", **model)
    await page.goto(f"{url}?at=served")
    await page.locator("#causes-of-failure tr", has_text="wrong path").locator("a code").click()
    await shows(page, "Transcript")
    await expect(page.locator(".fault")).to_have_text(
        ["Malformed: the reply has 2 code blocks, and may have only one."]
    )
    last = page.locator(".message").last
    await expect(last).to_contain_text(re.compile("last command.*exit 1.*absent: No such file", re.S))


async def test_expected_content_stands_beside_the_actual(page, root, url):
    log = "expected| a\nexpected| <b>\nactual| a\nactual| c\nnotes.txt has the wrong content\n"
    scores = [Score(name="reward", value=0, explanation=log)]
    RolloutStore(root / "contents/rollouts").put(rollout("t", 0, scores=scores))
    await page.goto(f"{url}rollouts?at=contents")
    await page.locator("td a").click()
    await shows(page, "notes.txt has the wrong content")
    await expect(page.locator(".texts pre")).to_have_text(["a <b>", "a c"])
    await expect(page.locator("mark")).to_have_text(["<b>", "c"])


async def test_a_built_in_verifier_shows_the_wrong_content(page, root, url, server):
    (task,) = generate_tasks("tasks", count=1, families=["write-text"])
    solution = (task / "solution/solve.sh").read_text()
    spoil = "for file in $(find . -type f); do echo 'error: extra' >> $file; done"
    server.script = [{"content": f"```bash\n{solution}\n{spoil}\nsubmit\n```"}]
    model = {"model__base_url": server.url, "model__name": "m", "agent__format": "fenced"}
    await asyncio.to_thread(evaluate, task, "bash", root / "spoilt", **model)
    await page.goto(f"{url}?at=spoilt")
    await page.locator("#causes-of-failure a", has_text="has the wrong content").click()
    await shows(page, "Expected", "Actual")
    await expect(page.locator("mark")).to_have_text(["error: extra"])


async def test_a_step_of_the_curve_leads_to_its_groups_and_a_group_to_its_step(page, url):
    await page.goto(f"{url}?at=wide")
    await page.locator("figure", has_text="training reward").locator("a", has_text="step 2").click()
    await shows(page, "Only the groups of step 2")
    assert await first_cells(page, "#groups") == ["3", "2"]
    await page.locator("#groups td a").first.click()
    await follow(page, "Attempt 1")
    await follow(page, "Taken by step 2")
    await shows(page, "Only the groups of step 2")


async def test_families_sort_and_tabs_and_pagers_stay_with_their_section(page, url):
    await page.goto(f"{url}?at=wide/eval/rl")
    await page.locator("#by-family").get_by_role("link", name="lowest first").click()
    await is_at(page, "By family")
    assert (await first_cells(page, "#by-family"))[:7] == [*(f"f{n}" for n in range(24, 30)), "f00"]
    await page.locator("#by-task").get_by_role("link", name="Next").click()
    await shows(page, "51 to 60 of 60")
    await is_at(page, "By task")
    assert (await first_cells(page, "#by-family"))[0] == "f24"


async def test_a_comparison_has_a_table_of_many_small_families(page, url):
    await page.goto(f"{url}compare?at=wide/eval/rl&before=wide/eval/base")
    await page.locator("#by-family").get_by_role("link", name="highest first").click()
    await is_at(page, "By family")
    best = page.locator("#by-family tbody tr").first
    assert (await best.inner_text()).split()[:5] == ["f03", "2", "0.000", "1.000", "+1.000"]
    await best.locator("a").click()
    await shows(page, "Only family f03")
    assert await first_cells(page, "#by-task") == ["f03/6", "f03/7"]


async def test_a_run_has_its_total_gain_its_floors_and_its_causes_of_failure(page, url):
    await page.goto(f"{url}?at=wide")
    await shows(page, "Floor: always answering 'yes' would score 0.200")
    own, outside = page.locator("#total-gain tbody tr").first, page.locator("#total-gain tbody tr").last
    await expect(own).to_contain_text(re.compile(r"0\.100 base.*0\.800 rl.*\+0\.700.*pass"))
    await expect(outside).to_contain_text(re.compile(r"quiz.*0\.200.*0\.100 base.*benchmark quiz@1"))
    await expect(own.locator(".gain")).to_be_in_viewport(ratio=1)
    await expect(page.locator("#causes-of-failure tbody tr")).to_contain_text(["malformed replies12100%"])
    await page.get_by_role("link", name="malformed replies", exact=True).click()
    await shows(page, "12 of 60 rollouts")
    await expect(page.locator("td .badge").first).to_be_in_viewport(ratio=1)


async def test_an_unfinished_evaluation_reads_as_in_report(page, root, url):
    write_run(root / "stopped")
    for file in (root / "stopped/eval/rl/rollouts").glob("git*"):
        file.unlink()
    outcome = read_outcome(root / "stopped")
    report, gate = outcome.stages["rl"], outcome.gates["rl"]
    assert report.label_reasons[-1] == "24 rollouts have not run yet"
    await page.goto(f"{url}?at=stopped")
    row = page.locator("#held-out-tasks tbody tr").last
    for text in (f"{report.mean:.3f}", f"{gate.delta:+.3f}", gate.verdict, report.label_reasons[-1]):
        await expect(row).to_contain_text(text)
    await row.get_by_role("link", name="rl", exact=True).click()
    await expect(page.locator(".tiles div", has_text="Tasks")).to_have_text(f"Tasks{report.tasks}/25")
    assert await first_cells(page, "#by-group") == ["files"]


# Pages of what the real commands wrote.


async def test_a_campaign_that_loop_wrote(page, root, url):
    with tarfile.open(ROOT / "tests/product/stored/e8b0069.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith("./campaign/")]
        archive.extractall(root / "looped", members, filter="data")
    await page.goto(f"{url}?at=looped/campaign")
    await shows(page, "Trial 0", "baseline", "sft from trial 0", "Development")
    await page.locator("a:has(.gain)").first.click()
    await shows(page, "dev against sft", "Paired tasks")
    await page.go_back()
    await follow(page, "Trial 1")
    await shows(page, "Development tasks", "SFT loss", "malformed replies")


async def test_what_an_audit_wrote(page, root, url):
    write_task(root / "audited/lax", test=passes_if("true"))
    recipe, settings = shellcamp.load_recipe(None, HOST), AuditSettings(repeats=1, first=True)
    await asyncio.to_thread(audit, str(root / "audited"), recipe, settings)
    await page.goto(f"{url}?at=audited/.audit")
    await shows(page, "needs repair")
    await follow(page, "lax")
    await shows(page, "Findings", "Shown by", "Runs")
    assert "no longer holds" not in await page.inner_text("main")


@pytest.mark.slow
async def test_a_job_that_harbor_wrote(page, root, url, harbor_python, debian):
    checks = "echo looked for done; " + passes_if("[ -f done ]")
    write_task("set/failing", solve="echo gave up", test=checks)
    run = ["run", "-p", "set", "-a", "oracle", "--env", "shellcamp.bridges.harbor_env:Native", "-y"]
    run += ["--ek", f"images=base:1={debian}", "--ek", "pull=false", "-o", root, "--job-name", "real-job"]
    run_harbor(harbor_python, "-c", "from harbor.cli.main import app; app()", *run)
    await page.goto(f"{url}?at=real-job")
    await shows(page, "Harbor job", "0.000", "Causes of failure")
    await page.locator("#causes-of-failure a code").click()
    await shows(page, "agent/oracle.txt", "gave up", "verifier/test-stdout.txt", "looked for done")
