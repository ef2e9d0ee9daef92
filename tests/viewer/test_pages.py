"""The viewer's server, its limits, and what it makes of damaged folders."""

import json
import random
import re
import shutil
import signal
import subprocess
from html import unescape
from html.parser import HTMLParser
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp import InputError, Message, ToolCall, Turn
from shellcamp.core.records import Tool
from shellcamp.examples.commands import RoundSettings
from shellcamp.examples.round import run_examples
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.documents import write_document
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest
from shellcamp.viewer import failure_causes, lists, single_file
from shellcamp.viewer.charts import curve
from shellcamp.viewer.malformed import malformed_turns
from shellcamp.viewer.markup import h
from shellcamp.viewer.pages import reward_badge
from shellcamp.viewer.routes import render
from shellcamp.viewer.site import Site
from tests.support.chat_server import call
from tests.support.evaluation import evaluate
from tests.support.harbor_jobs import graded, write_job
from tests.support.processes import SHELLCAMP, cli
from tests.support.tasks import write_task
from tests.support.viewer import rollout, viewing, write_audits, write_evaluation, write_everything, write_run


def links(content):
    return list(map(unescape, re.findall(r'<a href="([^"]*)"', content)))


def text_of(root, target="/"):
    return unescape(re.sub(r"<[^>]*>", "", render(Site(Path(root)), target)[2]))


def crawl(root):
    """The status and content of every page that links lead to."""
    site, pages, waiting = Site(Path(root), live=False), {}, ["/"]
    while waiting:
        if (target := waiting.pop()) not in pages:
            status, _, content = render(site, target)
            pages[target] = status, content
            waiting += links(content)
    return pages


def files_in(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path(root).rglob("*")}


def test_every_link_leads_to_a_page_and_nothing_is_written():
    write_everything("runs")
    shutil.rmtree("runs/deep")  # It holds the same kinds of folder again.
    Path("runs/first/rl/rollouts.index").unlink()
    before, pages = files_in("runs"), crawl("runs")
    assert {target.partition("?")[0] for target in pages} == {
        "/",
        "/rollouts",
        "/rollout",
        "/group",
        "/compare",
    }
    assert not [target for target, (status, page) in pages.items() if status != 200 or "notice bad" in page]
    assert files_in("runs") == before


@pytest.mark.heavy
def test_the_command_shows_a_real_evaluation_without_torch(server, monkeypatch):
    server.script = [call(r"printf '\033[1m<i>bold'; touch done"), {"content": "Finished."}]
    evaluate(write_task("t"), "bash", "runs/one", model__base_url=server.url, model__name="m")
    Path("absent").mkdir()
    Path("absent/torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(Path("absent").resolve()), prepend=":")
    with subprocess.Popen([*SHELLCAMP, "view", "--port=0", "--json"], stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert url.startswith("http://127.0.0.1:") and "1.000" in httpx.get(url).text
            page = httpx.get(f"{url}group?at=one&task=t").text
        finally:
            process.send_signal(signal.SIGINT)
    assert "touch done" in page and "&lt;i&gt;bold" in page and "\x1b" not in page
    assert process.returncode == 0


@pytest.mark.heavy
def test_bad_input_gets_one_message():
    write_evaluation(Path("out"), 1)
    Path("notes.html").write_text("mine")
    with viewing("out") as url:
        taken = cli("view", "out", "--port", httpx.URL(url).port)
    for done, words in ((taken, "pick another"), (cli("view", "nowhere"), "nowhere: no such folder")):
        assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
    for name in ("notes.html", "out", "notes.html/below.html"):
        with pytest.raises(InputError, match="give another name"):
            single_file.write_report(Path("out"), Path(name))
    assert Path("notes.html").read_text() == "mine"
    for query in ("min=high", "max=nan", "reward=pased", "cause=lop", "from=x&text=a", "task=%ff"):
        assert render(Site(Path("out")), f"/rollouts?{query}")[0] == 400
    assert render(Site(Path("out")), "/?view=1&self=2&page=-1&order=odd")[0] == 200


def test_only_loopback_names_are_answered_and_only_reading():
    write_evaluation(Path("out"), 1)
    with viewing("out") as url, httpx.Client(base_url=url) as client:
        for host, status in {"localhost:9": 200, "[::1]": 200, "other.test": 403, "[": 403, "": 403}.items():
            answer = client.get("/", headers={"Host": host})
            assert (answer.status_code, "git/0" in answer.text) == (status, status == 200)
        assert client.post("/").status_code == 501
        policy = client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_nothing_outside_the_folder_is_shown():
    write_everything("runs")
    write_run(Path("private"))
    RolloutStore(Path("private/rollouts")).put(rollout("SECRET", 1))
    (secret,) = Path("private/rollouts").resolve().iterdir()
    (trial,) = Path("runs/jobs/night").glob("*/verifier")
    for link, target in {
        "runs/linked": secret.parents[1],
        "runs/first/sft/rollouts": secret.parent,
        "runs/first/rl/rollouts/more": secret.parent,
        "runs/first/rl/rollouts/x.json": secret,
        trial / "test-stderr.txt": secret,
    }.items():
        Path(link).parent.mkdir(exist_ok=True)
        Path(link).symlink_to(target)
    site = Site(Path("runs"))
    refused = ["/?at=..", "/?at=linked", f"/?at={secret.parents[1]}", "/?at=a%00", "/../private/run.json"]
    names = (secret, "x.json", f"more/{secret.name}", f"../../../../private/rollouts/{secret.name}")
    refused += [f"/rollout?at=first/rl&name={name}" for name in names]
    assert [render(site, target)[0] for target in refused] == [404] * len(refused)
    for target in ("/rollouts?at=first/rl", "/rollouts?at=first/sft", "/group?at=jobs/night&task=chess"):
        status, _, content = render(site, target)
        assert status == 200 and "SECRET" not in content
    write_job("private/job", {"SECRET": [1]})[0].rename("private/trial")
    Path("runs/jobs/night/linked__1234567").symlink_to(Path("private/trial").resolve())
    assert "links out of" in (text := text_of("runs", "/?at=jobs/night")) and "SECRET" not in text


def test_a_trajectory_that_is_a_list_of_chat_messages_is_shown():
    (trial,) = write_job("runs/job", {"chess": [1]})
    said = [{"role": "user", "content": "Castle."}, {"role": "assistant", "content": "The king has moved."}]
    (trial / "agent").mkdir()
    (trial / "agent/trajectory.json").write_text(json.dumps(said))
    text = text_of("runs", "/group?at=job&task=chess")
    assert "The king has moved." in text and "cannot be read" not in text


@pytest.mark.parametrize("junk", [b"", b'{"format": 1, "ste', b'{"format": 1}', b"\xff\0"])
def test_a_damaged_file_spoils_only_its_own_part(junk):
    write_everything("runs")
    for name in (
        "first/eval/base/run.json",
        "tasks/.audit/fine/audit.json",
        "deep/down/campaign/status.json",
    ):
        Path("runs", name).write_bytes(junk)
    for pattern in ("first/rl/rollouts/*2/*.0.json", "first/rl/payments/*/*", "jobs/*/*/agent/*"):
        next(Path("runs").glob(pattern)).write_bytes(junk)
    for name in ("first/rl/metrics.jsonl", "first/rl/rollouts.index", "deep/down/campaign/memory.jsonl"):
        with Path("runs", name).open("ab") as file:
            file.write(junk)
    for target, parts in {
        "/": ("0.720", "jobs/night", "deep/down/campaign"),
        "/?at=first": ("run.json: damaged", "0.720", "RL training reward0.75", "cannot be read", "proxy"),
        "/group?at=first/rl&group=1": ("Look first.", "damaged"),
        "/group?at=jobs/night&task=chess": ("trajectory.json cannot be read", "test_move PASSED"),
        "/?at=tasks/.audit": ("Damaged1", "an empty file passes"),
    }.items():
        text = text_of("runs", target)
        assert all(part in text for part in parts), text


def test_an_audit_of_a_task_that_has_changed_says_so():
    write_audits(Path("tasks"))
    assert "no longer holds" not in text_of("tasks", "/?at=.audit")
    Path("tasks/fine/instruction.md").write_text("Something else.")
    assert "no longer holds: fine: was edited" in text_of("tasks", "/?at=.audit/fine")


def test_the_agents_of_one_harbor_job_are_not_pooled():
    write_job("job", {"t": [graded(n) | {"agent_info": {"name": name}} for n, name in enumerate("ab")]})
    assert "0.500" not in text_of("job") + text_of(".")
    assert "Reward1" in text_of("job", links(render(Site(Path("job")), "/rollouts?job=b")[2])[-1])


def test_pages_and_searches_reach_every_rollout_once(monkeypatch):
    chance, store = random.Random(0), RolloutStore(Path("rl/rollouts"))
    rewards = [chance.choice([None, 0, 0.5, 1]) for _ in range(130)]
    for group, reward in enumerate(rewards):
        store.put(rollout(f"t{group}", reward, 0, group))

    def groups(query, onward):
        found, target = [], f"/rollouts?{query}"
        while target:
            content = render(Site(Path("rl")), target)[2]
            found += map(int, re.findall(r'href="/group\?group=(\d+)"', content))
            target = unescape("".join(re.findall(f'href="([^"]*)">{onward}<', content)))
        return found

    def having(*values):
        return [group for group, reward in enumerate(rewards) if reward in values]

    assert groups("", "Next") == groups("text=LS+/APP", "Search on") == list(range(130))
    assert groups("reward=failed", "Next") == groups("max=0", "Next") == having(0)
    assert groups("min=0.5&stop=Submitted", "Next") == having(0.5, 1)
    assert groups("text=tool_calls", "Search on") == []
    monkeypatch.setattr(lists, "SEARCH_SECONDS", 0)
    assert groups("text=is+full&task=t1", "Search on") == [n for n in having(None) if str(n)[0] == "1"]


def test_long_output_is_cut_until_it_is_asked_for():
    reply = Message(role="assistant", content="a" * 30_000 + "middle" + "z" * 30_000)
    RolloutStore(Path("rl/rollouts")).put(rollout("t", 1, turns=[Turn(reply=reply)]))
    content = render(Site(Path("rl")), "/group?task=t")[2]
    assert "middle" not in content and "middle" in text_of("rl", links(content)[-1])


def test_the_single_file_keeps_to_its_size_and_may_be_written_again(monkeypatch):
    write_run(Path("run"))
    monkeypatch.setattr(single_file, "MAX_BYTES", 100_000)
    for _ in range(2):
        single_file.write_report(Path("run"), Path("report.html"))
    text = Path("report.html").read_text()
    assert len(text) < 115_000 and "<a>" in text
    pages, sections = (set(re.findall(f'<{tag} id="([^"]*)"', text)) for tag in ("div", "section"))
    assert {link[1:] for link in links(text)} - sections == pages


@pytest.mark.heavy
def test_a_folder_without_one_score_has_a_single_file_too():
    write_audits(Path("tasks"))
    done = cli("report", "tasks", "--html", "audits.html", "--json")
    assert json.loads(done.stdout) == {"html": "audits.html"}
    assert "an empty file passes" in Path("audits.html").read_text()
    with pytest.raises(InputError, match="holds no run"):
        single_file.write_report(Path("tasks/fine"), Path("nothing.html"))


@pytest.mark.heavy
def test_a_run_that_has_just_begun_has_pages_and_a_single_file():
    settings = {"model.base_url": "http://me:SECRET@localhost/v1"}
    write_document(Path("run/run.json"), Manifest(kind="run", settings=settings).model_dump())
    Path("run/rl").mkdir()
    assert "training stage" in text_of("run", "/?at=rl")
    assert cli("report", "run", "--html", "run.html").returncode == 0
    text = Path("run.html").read_text()
    assert "Nothing has been evaluated yet" in text and "http://localhost/v1" in text and "SECRET" not in text
    Path("run/notes.txt").touch()
    with pytest.raises(InputError, match="is not a folder"):
        single_file.write_report(Path("run/notes.txt"), Path("notes.html"))


def test_a_run_is_not_taken_for_an_evaluation_without_rollouts():
    write_run(Path("runs/a"))
    for target in ("/rollouts?at=a", "/compare?at=a&before=a/eval/base"):
        assert "Choose one of its stages" in text_of("runs", target)


def test_a_memory_of_examples_is_no_campaign():
    write_evaluation(Path("runs/one"), 1)
    Path("ex").mkdir()
    run_examples(Path("ex"), Path("runs/memory.jsonl"), RoundSettings())
    assert "/?at=one" in links(render(Site(Path("runs")), "/")[2])


def test_one_agent_of_a_harbor_job_can_be_compared():
    write_job("jobs/two", {"t": [graded(n) | {"agent_info": {"name": name}} for n, name in enumerate("ab")]})
    write_job("jobs/one", {"t": [0]})
    pages = crawl("jobs")
    assert {status for status, _ in pages.values()} == {200}
    assert "+1.000" in pages["/compare?at=two&before=one&job=b"][1]


@pytest.mark.parametrize(
    ("lag", "batches", "second"),
    [(0, None, [2, 3]), (1, None, [2, 4]), (1, [[0, 3], [2, 5]], [2, 5])],
    ids=["no lag", "the lanes of earlier releases", "a pool"],
)
def test_a_step_is_shown_with_the_groups_that_it_took(lag, batches, second):
    write_document(Path("run/run.json"), Manifest(kind="run", settings={"rl.lag": lag}).model_dump())
    stage = StageStore(Path("run/rl"))
    for step, first_group in ((1, 1 if lag else 0), (2, 2)):
        stage.log({"step": step, "reward": 0.5, "first_group": first_group, "groups": 2})
    for group in range(7):
        stage.rollouts.put(rollout("t", 1, 0, group))
    if batches:
        write_document(Path("run/rl/batches.json"), {"taken": [{"positions": taken} for taken in batches]})
    content = render(Site(Path("run")), "/?at=rl&step=2")[2]
    assert sorted(map(int, re.findall(r'"/group\?at=rl&amp;group=(\d+)"', content))) == second
    assert "Taken by step 2" in text_of("run", f"/group?at=rl&group={second[1]}")
    assert "No finished step" in text_of("run", "/group?at=rl&group=6")
    assert "No step 3" in text_of("run", "/?at=rl&step=3")


def called(name, arguments):
    return {"tool_calls": [ToolCall(id="1", name=name, arguments=arguments)]}


@pytest.mark.parametrize(
    ("reply", "has_tools", "reason"),
    [
        ({"content": " "}, False, "is empty"),
        ({"content": "ls"}, False, "has no code block"),
        ({"content": "```bash\nls"}, False, "never closed"),
        ({"content": "```bash\nls\n```\n```bash\npwd\n```"}, False, "has 2 code blocks"),
        ({"content": "```ruby\nputs\n```"}, False, "labelled ruby"),
        ({"content": "ls"}, True, "calls no tool"),
        (called("", "{"), True, "cannot be parsed"),
        (called("bash", "ls"), True, "not a JSON object"),
        (called("shell", {}), True, "no tool shell"),
        (called("bash", {"cmd": "ls"}), True, "lacks the argument command"),
    ],
)
def test_the_reason_for_a_malformed_turn(reply, has_tools, reason):
    tools = [Tool(name="bash", description="", parameters={"required": ["command"]})] if has_tools else []
    turns = [Turn(reply=Message(role="assistant", **reply), tools=tools)]
    assert reason in malformed_turns(rollout("t", 0, turns=turns, calls=[]), "bash")[0]


def test_a_reply_is_not_malformed_if_its_agent_may_answer_in_prose_or_ran_out_of_time():
    prose = {"turns": [Turn(reply=Message(role="assistant", content="Done."))], "calls": []}
    for agent in ("command", "mine:Agent", "unheard-of", None):
        assert malformed_turns(rollout("t", 0, **prose), agent) == {}
    assert malformed_turns(rollout("t", 0, stop="timeout", **prose), "bash") == {}


def test_very_many_failures_are_sampled_for_their_causes_and_filtered_in_full(monkeypatch):
    write_evaluation(Path("out"), 2)
    monkeypatch.setattr(failure_causes, "MAX_DIAGNOSED", 10)
    assert "a sample of 9 of the 43 rollouts" in text_of("out")
    assert "42 of 50 rollouts" in text_of("out", "/rollouts?cause=malformed_replies")


def test_a_cause_is_not_read_from_outside_the_folder():
    (trial,) = write_job("runs/job", {"t": [0]})
    Path("secret.txt").write_text("SECRET")
    (trial / "verifier").mkdir()
    (trial / "verifier/test-stdout.txt").symlink_to(Path("secret.txt").resolve())
    assert "Causes of failure" in (text := text_of("runs", "/?at=job")) and "SECRET" not in text


def test_a_near_pass_does_not_read_as_one():
    assert ">0.99996<" in reward_badge(0.99996)


def test_a_long_curve_keeps_its_spikes():
    drawn = curve("gap", [(step, 7.0 if step == 5003 else 1.0) for step in range(20_000)])
    heights = [point.split(",")[1] for point in re.search(r'points="([^"]*)"', drawn)[1].split()]
    assert len(heights) < 1000 and heights.count("0.0") == 1


@settings(max_examples=200, derandomize=True, database=None)
@given(st.text(st.one_of(st.sampled_from("<>&\"'/ a\x1b\u202e\ud800"), st.characters())))
def test_any_text_stays_text(text):
    tags, parser, made = [], HTMLParser(), h("p", text, title=text)
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, [name for name, _ in attributes]))
    parser.feed(made.encode().decode())
    assert [tag for tag in tags if tag != ("span", ["class"])] == [("p", ["title"])]
    assert not set(made) & set("\x00\x1b\x9b\r\u202e\u2066")
