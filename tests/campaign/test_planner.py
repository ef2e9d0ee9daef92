"""Campaign files, the planners and the notebook. Nothing is trained here."""

import asyncio
import csv
import json
import random
from pathlib import Path

import pytest
import tomli_w

from shellcamp import InputError
from shellcamp.campaign import gate_tasks, model_planner, rule_planner, startup, summaries
from shellcamp.campaign.dry_run import plan_campaign
from shellcamp.campaign.history import describe, history
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import load_campaign, shipped
from shellcamp.core.trials import Findings, Gate, Trial
from shellcamp.runs.smoke import cut_down
from shellcamp.store.campaigns import CampaignMemory

GOAL = {"model_size": "2B", "benchmark": "terminal-bench@2.0", "threshold": 40}
GAINED = {"score": 0.5, "gain": 0.2, "gain_ci95": (0.1, 0.3)}
EASY, HARD = {"tasks.train_tiers": [1]}, {"tasks.train_tiers": [2, 3]}
LEVEL = {"score": 0.5, "gain": 0.0, "gain_ci95": (-0.1, 0.1)}


def space_of(**keys):
    Path("c.toml").write_text(tomli_w.dumps({"recipe": "families", "goal": GOAL} | keys))
    return SearchSpace(load_campaign("c.toml"))


@pytest.fixture(scope="module")
def space():
    return SearchSpace(load_campaign("cpu"))


def past(space, *runs, base=None):
    """Each run is a stage, its changes and its findings, and starts from the one before."""
    trials = [Trial(number=0, hypothesis="", findings=Findings(**base or {"score": 0.1}))]
    for number, (stage, changes, found) in enumerate(runs, 1):
        mark = space.fingerprint(number - 1, stage, changes)
        plan = {"start": number - 1, "stage": stage, "changes": changes, "fingerprint": mark}
        trials.append(Trial(number=number, hypothesis="", findings=Findings(**found), **plan))
    return history(trials)


@pytest.mark.parametrize(
    ("runs", "diagnosis", "stage", "changes"),
    [
        ([("rl", {}, GAINED | {"format_share": 0.4})], "format_errors", "sft", {}),
        ([("sft", {}, GAINED)], "progress", "rl", {}),
        ([("rl", {}, GAINED | {"flat_share": 0.8, "pass_rate": 0.9})], "too_easy", "rl", HARD),
        ([("rl", {}, GAINED | {"flat_share": 0.8, "pass_rate": 0.1})], "too_hard", "rl", EASY),
        ([("rl", {}, {"failure": "no_signal"})], "too_hard", "rl", EASY),
        ([("rl", {}, {"failure": "diverged"})], "diverged", "rl", {"rl.learning_rate": 1.5e-4}),
        (
            [("rl", {}, LEVEL | {"causes": {"bad_syntax": 0.15, "wrong_path": 0.1}})],
            "bad_commands",
            "sft",
            {},
        ),
        ([("sft", {}, LEVEL | {"causes": {"loop": 0.3, "limit": 0.21}})], "loops", "rl", {}),
        ([("sft", {}, GAINED | {"causes": {"bad_syntax": 0.4}})], "progress", "rl", {}),
        ([("rl", {}, LEVEL | {"causes": {"loop": 0.1, "wrong_result": 0.4}})], "plateau", "distill", {}),
        ([("rl", {}, LEVEL)], "plateau", "distill", {}),
        ([("sft", {}, GAINED), ("rl", {}, LEVEL), ("distill", {}, LEVEL)], "plateau", "sft", {}),
        ([("rl", {"rl.order": "signal"}, GAINED)], "progress", "rl", {"rl.order": "signal"}),
    ],
)
def test_the_rules_act_on_their_diagnosis(space, runs, diagnosis, stage, changes):
    plan = rule_planner.plan(space, past(space, *runs))
    assert (plan.diagnosis, plan.stage, plan.changes) == (diagnosis, stage, changes)
    assert plan.hypothesis.endswith(".") and ", so " in plan.hypothesis


def test_rollouts_that_reach_a_limit_get_the_next_higher_one():
    space = space_of(vary={"agent.max_turns": [2, 12, 6]})
    trials = past(space, base={"score": 0.1, "causes": {"limit": 0.6}})
    plan = rule_planner.plan(space, trials)
    assert (plan.diagnosis, plan.stage, plan.changes) == ("limits", "rl", {"agent.max_turns": 6})
    assert "limit (60%)" in describe(trials[0].findings)


@pytest.mark.parametrize("seed", range(2))
def test_no_trial_comes_twice_and_the_rules_run_out(space, seed):
    rng, trials = random.Random(seed), [Trial(number=0, hypothesis="", findings=Findings(score=0.6))]
    while plan := rule_planner.plan(space, history(trials)):
        found = rng.choice([LEVEL, LEVEL | {"flat_share": 0.9, "pass_rate": 0.9}, {"failure": "diverged"}])
        mark = space.fingerprint(plan.start, plan.stage, plan.changes)
        trials.append(Trial(number=len(trials), fingerprint=mark, findings=Findings(**found), **vars(plan)))
        assert not space.why_forbidden(plan.stage, plan.changes) and len(trials) < 40
    assert len({(t.stage, json.dumps(t.changes)) for t in trials}) == len(trials) > 10


def test_a_seed_a_speed_setting_or_another_stages_key_make_no_new_trial(space):
    same = SearchSpace(
        load_campaign("cpu", {"set.seed": 5, "set.rollout.concurrency": 3, "set.sft.epochs": 9})
    )
    longer = SearchSpace(load_campaign("cpu", {"set.rl.steps": 99}))
    assert space.fingerprint(1, "rl", {}) == same.fingerprint(1, "rl", {}) != longer.fingerprint(1, "rl", {})
    assert space.effective_changes("rl", {"sft.learning_rate": 4e-4, "tasks.train_tiers": []}) == {}


def test_a_model_plans_within_the_allowed_changes_and_sees_no_held_out_result(server):
    space = space_of(vary={"rl.steps": [5]}, planner={"model": "m", "base_url": server.url})
    gate = Gate(name="held_out", outcome="passed", explanation="0.987", score=0.987)
    trials = [
        Trial(number=0, hypothesis="", findings=Findings(score=0.1)),
        Trial(
            number=1,
            stage="rl",
            hypothesis="h",
            fingerprint=space.fingerprint(0, "rl", {}),
            findings=Findings(**GAINED),
            gates=(gate,),
            outcome="promoted",
            lesson="0.987",
        ),
    ]
    plans = [
        {"start": 0, "stage": "rl", "changes": {"tasks.held_out": "easy"}},
        {"start": 0, "stage": "rl", "changes": {"rl.steps": 15}},
        {"start": 1, "stage": "RL", "changes": {"rl": {"steps": 5}}},
    ]
    server.script = [{"content": json.dumps(plan | {"hypothesis": "Go on."})} for plan in plans]
    plan = asyncio.run(model_planner.ask(space, history(trials), Path("tokens.json")))
    assert (plan.start, plan.stage, plan.changes, plan.planner) == (1, "rl", {"rl.steps": 5}, "m")
    said = json.dumps(server.requests)
    assert "may not vary" in said and "trial 1 did just that" in said and "0.500" in said
    assert "0.987" not in said and "promoted" not in said


@pytest.mark.heavy
@pytest.mark.usefixtures("harbor_python")
@pytest.mark.parametrize("name", shipped())
def test_shipped_campaigns_are_valid_and_their_models_small_enough(name):
    space = SearchSpace(load_campaign(name.upper()))
    startup.check_size(space)
    assert space.campaign.goal.benchmark == "terminal-bench@2.0"


@pytest.mark.parametrize("threshold", [0.4, 40, "40%", " 40 % "])
def test_a_goal_may_be_written_in_several_ways(threshold):
    goal = space_of(goal=GOAL | {"threshold": threshold, "model_size": "2b"}).campaign.goal
    assert str(goal) == "a model of at most 2B parameters above 40% on terminal-bench@2.0"


def test_a_campaign_may_be_saved_in_other_ways():
    text = shipped()["cpu"].read_text().replace('"sft"', '"SFT"').replace("\n", "\r\n\r\n")
    Path("c.toml").write_bytes(text.encode("utf-8-sig"))
    assert load_campaign("c.toml") == load_campaign("cpu")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"budget": {"trails": 3}}, "unknown key 'budget.trails'; did you mean 'budget.trials'"),
        ({"goal": {"model_size": "2B", "threshold": 0.4}}, "goal.benchmark is required"),
        ({"goal": GOAL | {"model_size": "big"}}, "goal.model_size = 'big'"),
        ({"goal": GOAL | {"threshold": 1}}, "no score is above 1"),
        ({"goal": GOAL | {"model_size": "100M"}}, "goal.model_size is 100,000,000"),
        ({"vary": {"rl.steps": 5}}, "give a list"),
        ({"vary": {"rl.stepz": [5]}}, "did you mean 'rl.steps'"),
        ({"vary": {"rl.steps": [5, -1]}}, "rl.steps = -1"),
        ({"vary": {"tasks.held_out": ["easy"]}}, "no trial may change this"),
        ({"vary": {"eval.attempts": [2]}}, "no trial may change this"),
        ({"vary": {"distill.tasks": [2]}}, "no trial has its stage"),
        ({"vary": {"agent.search_url": ["http://u:p@127.0.0.1"]}}, "no trial may change an address"),
        ({"set": {"tasks": {"limit": 5}}}, "tasks.limit"),
        ({"planner": {"model": "m"}}, "planner.base_url"),
    ],
)
def test_bad_campaigns_are_named(keys, said):
    with pytest.raises(InputError, match=said):
        startup.check_size(space_of(**keys))


@pytest.mark.parametrize("key", ["eval.agent.max_turns", "eval.sampling.max_tokens"])
def test_an_evaluation_setting_can_be_neither_added_nor_dropped_once_there_is_a_score(key):
    plain, changed = space_of(), space_of(set={key: 9})
    for out, first, second in ((Path("a"), plain, changed), (Path("b"), changed, plain)):
        baseline = Trial(number=0, hypothesis="", outcome="baseline")
        startup.open_memory(first, out).record("trial", trial=baseline.model_dump())
        startup.open_memory(first, out)
        with pytest.raises(InputError, match=f"{key} was .* would mix results"):
            startup.open_memory(second, out)


def test_a_stop_within_a_trial_does_not_excuse_the_errors_of_its_training():
    memory, stop = CampaignMemory(Path()), {"reason": "infrastructure", "explanation": ""}
    for outcome, halted_after in (("running", None), ("rejected", 0)):
        memory.record("trial", trial=Trial(number=0, hypothesis="", outcome=outcome).model_dump())
        memory.record("stop", stop=stop)
        assert memory.halted_after == halted_after


def test_the_development_tasks_of_an_openenv_server_are_never_its_held_out_seeds():
    served = {"url": "http://127.0.0.1:1", "train": "0-9", "dev": "10-19", "held_out": "20-29"}
    space = space_of(set={"tasks": {"generate": False, "dev": "openenv", "openenv": served}})
    assert gate_tasks.dev_source(space, Path()).overrides["tasks.openenv.held_out"] == "10-19"


def test_a_smoke_run_gets_the_sandboxs_options_and_the_memory_does_not():
    space = space_of(set={"sandbox": {"backend": "harbor:e2b", "options": {"token": "hush"}}})
    assert cut_down(space.recipe("rl", {})).sandbox.options == {"token": "hush"}
    assert "hush" not in json.dumps(startup.open_memory(space, Path("out")).settings)


def test_the_mix_and_the_teacher_vary_in_the_stages_that_use_them():
    vary = {"tasks.mix.more.weight": [3], "teacher.model.name": ["large", "larger"]}
    keys = {"stages": ["sft", "distill", "rl"], "vary": vary}
    space = space_of(set={"tasks.mix.more.path": "more"}, **keys)
    assert not list(space.unused_keys())
    assert ["teacher.model.name" in space.options(stage) for stage in space.stages] == [False, True, False]
    assert space.recipe("distill", {"teacher.model.name": "larger"}).teacher.model == {"name": "larger"}
    assert space.recipe("sft", {"tasks.mix.more.weight": 3}).tasks.mix["more"].weight == 3
    assert len({space.fingerprint(0, "distill", {"teacher.model.name": name}) for name in "ab"}) == 2
    on_policy = {"tasks.mix.more.path": "more", "teacher.hint": "Try.", "rl.distill": {}}
    assert "teacher.model.name" in space_of(set=on_policy, **keys).options("rl")


def test_a_dry_run_names_a_teacher_whose_folder_is_missing():
    space = space_of(stages=["distill"], vary={"teacher.model.name": ["runs/first/sft"]})
    with pytest.raises(InputError, match="'runs/first/sft': no such folder"):
        plan_campaign(space.campaign, "out")


def test_only_the_held_out_gate_takes_a_part_of_a_named_set():
    part = {"path": GOAL["benchmark"], "limit": 5, "agent": {"max_turns": 7}}
    space = space_of(set={"eval.sets.part": part}, gates={"dev": {"tasks": "part"}})
    assert gate_tasks.benchmark_source(space).overrides == {"eval.agent.max_turns": 7, "tasks.tiers": ()}
    with pytest.raises(InputError, match="the development gate takes a whole set"):
        gate_tasks.dev_source(space, Path())


def test_a_recipe_of_composed_tasks_is_not_gated_on_the_families():
    plan = space_of(recipe="quickstart").recipe(None, {}).tasks.generate
    assert (plan.held_out, plan.composed_held_out) == (0, 100)


def test_a_share_needs_training_tasks():
    with pytest.raises(InputError, match=r"share of tasks\.train"):
        gate_tasks.dev_source(space_of(set={"tasks.held_out_share": 0.1}), Path())


def test_an_empty_table_turns_its_part_on():
    assert load_campaign("cpu", {"set": {"vllm": {}}, "set.seed": 1}).set == {"vllm": {}, "seed": 1}


def test_a_models_words_stay_text_in_the_notebook():
    memory, texts = (
        CampaignMemory(Path()),
        ["=1+1", " @SUM(A1)", "\t-2+3", '"=A1"', "a,=b\n+c", "\x1b[31m<b>![x](//h)"],
    )
    for number, text in enumerate(texts):
        memory.record("trial", trial=Trial(number=number, hypothesis=text, lesson=text).model_dump())
    summaries.write(Path(), memory.standing())
    with Path("results.tsv").open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    expected = ["'=1+1", "'@SUM(A1)", "'-2+3", '\'"=A1"', "a,=b +c", "[31m<b>![x](//h)"]
    assert [row["hypothesis"] for row in rows] == [row["lesson"] for row in rows] == expected
    assert '"a,=b +c"' in Path("results.tsv").read_text() and summaries.cell(-0.25) == "-0.25"
    assert r"[31m\<b\>![x]\(//h)" in Path("memory.md").read_text()


@pytest.mark.parametrize(
    ("keys", "unused"),
    [
        ({"set": {"rl.clip": 0.1}}, ["rl.clip"]),
        ({"vary": {"agent.compact_after": [500]}}, ["agent.compact_after"]),
        ({"set": {"rl.clip": 0.1, "rl.divergence": 0.3}, "vary": {"rl.loss": ["grpo"]}}, []),
        ({"vary": {"rl.clip": [0.1], "rl.loss": ["grpo"]}}, []),
    ],
)
def test_a_key_is_unused_only_if_no_trial_reads_it(keys, unused):
    assert [found.key for found in space_of(**keys).unused_keys()] == unused


def test_an_unused_key_is_refused_unless_the_campaign_was_begun_with_it(monkeypatch):
    idle = space_of(set={"agent.compact_after": 500})
    with pytest.raises(InputError, match=r"agent\.compact_after = 500: has no effect"):
        startup.open_memory(idle, Path("new"))
    with monkeypatch.context() as earlier:
        earlier.setattr(idle, "unused_keys", list)
        baseline = Trial(number=0, hypothesis="", outcome="baseline")
        startup.open_memory(idle, Path("old")).record("trial", trial=baseline.model_dump())
    for space in (idle, space_of()):
        assert startup.open_memory(space, Path("old")).best
