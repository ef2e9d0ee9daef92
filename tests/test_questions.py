import csv
import io
import json
import random
from pathlib import Path

import pytest
from support import evaluate, stored, write_task

from shellcamp import InputError, load_recipe, load_tasks
from shellcamp.environments.question import QuestionEnvironment
from shellcamp.pipeline.shell import open_shell
from shellcamp.pipeline.tasks.prebuild import prebuild
from shellcamp.rollout.nodes import parcels
from shellcamp.tasks.question_matching import is_close, matches

ROWS = [
    {"question": 'How many "legs"; in all,\nhave 3 cats?', "answer": 12, "level": 1},
    {"question": "Which café?", "answer": "Zoë, or none", "level": 2},
    {"question": "Half of 5?", "answer": 2.5, "level": 2},
    {"question": "Is it so?", "answer": False, "level": 3},
]


def jsonl(path, *rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def gaia(name, answer="4", file="", level=1):
    row = {"task_id": name, "Question": f"What is {name}?", "Level": level, "Final answer": answer}
    return row | {"file_name": file, "Annotator Metadata": {"Steps": "It is SECRET."}, "Why": "SECRET"}


def meaning(source):
    return sorted((t.name, t.digest, t.instruction, repr(t.metadata), t.refusal) for t in load_tasks(source))


def test_matching_gives_the_verdicts_that_gaias_scorer_gave():
    """Recorded by benchmarks/gaia_matching.py --cases 400 --seed 1."""
    cases = list(map(json.loads, Path(__file__).with_name("gaia_verdicts.jsonl").read_text().splitlines()))
    assert len(cases) == 400 and len({tuple(case[2:]) for case in cases}) == 3
    assert [[*case[:2], matches(*case[:2]), is_close(*case[:2])] for case in cases] == cases


def test_files_saved_in_any_way_read_as_the_clean_one():
    clean, rng = meaning(jsonl("clean.jsonl", *ROWS)), random.Random(0)
    assert len(clean) == 4 and not any(row[-1] for row in clean)
    for _ in range(120):
        case, rows = rng.choice([str.upper, str.title, " {} ".format]), rng.sample(ROWS, len(ROWS))
        rows = [{case(key): value for key, value in row.items()} for row in rows]
        if delimiter := rng.choice([",", ";", "\t", None]):
            out = io.StringIO(newline="")
            out.write(rng.choice(["", "\n", "My questions\n\n"]))
            writer = csv.writer(out, delimiter=delimiter, lineterminator=rng.choice(["\n", "\n\n"]))
            writer.writerows([rows[0], *(row.values() for row in rows), [""] * 3])
            text = out.getvalue()
        else:
            text = "\n" + "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        Path("saved").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert meaning("saved") == clean, text


def test_other_columns_are_never_taken_for_the_answer_or_dropped_unseen(caplog):
    from pyarrow import array, parquet, table

    Path("q.csv").write_text("question,answer,output,Choices\na,,a guess,\nb,1,2,x or y\n,3,,\n,4,,\n")
    tasks = load_tasks("q.csv")
    assert [task.question and task.question.answer for task in tasks] == [None, "1", None, None]
    assert len({task.name for task in tasks}) == 4 and "what it needs of 'Choices'" in caplog.text
    jsonl("both/questions.jsonl", *ROWS).with_suffix(".csv").write_text("question,answer\na,b\n")
    assert len(load_tasks("both")) == 4 and "left out both/questions.csv" in caplog.text
    worked = jsonl("q.jsonl", {"question": "?", "answer": "2 * 600 = <<2*600=1200>>1,200\n#### 1,200"})
    prose = jsonl("prose.jsonl", {"problem": "?", "solution": "Let $x$ be 2.", "answer": 2})
    own = jsonl("own.jsonl", {"question": "?", "solution": "guess(2)", "answer": 2})
    assert load_tasks(own)[0].question.solution == ("guess(2)",)
    assert load_tasks(prose)[0].question.solution == () and "solutions are left out" in caplog.text
    parquet.write_table(table({"question": ["?", "!"], "answer": array([2.1, None], "float32")}), "q.parquet")
    assert [load_tasks(file)[0].question.answer for file in (worked, "q.parquet")] == ["1200", "2.1"]


def test_numbers_keep_their_value():
    spelt = ["42", "42.0", "4.2e1", '"042"', "1e3", str(10**30 + 1), "0", "true", "[7]"]
    lines = (f'{{"id": {n}, "question": "?", "answer": {text}}}\n' for n, text in enumerate(spelt))
    Path("q.jsonl").write_text("".join(lines))
    tasks = load_tasks("q.jsonl")
    wanted = ["42", "42", "42", "042", "1000", str(10**30 + 1), "0", "true", "7"]
    assert [task.question.answer for task in tasks] == wanted
    assert len({task.digest for task in tasks[:4]}) == 1 and tasks[0].name == "0"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"question,reply\na,b\n", "starts with 'question,reply'"),
        (b'{"question": "a", "reply": "b"}', r"no answer among its columns \(question, reply\)"),
        (b"question,answer\na, b,c\n", "q:2: has more cells than the header"),
        (b'question,answer\na,b\n"c,d\n', "q:3: not valid CSV"),
        (b"question,answer\ncaf\xe9,b\n", "q:2: not UTF-8"),
        (b"question,answer,Answer\na,b,c\n", "two columns"),
        (b"question,answer,answer\na,b,c\n", "two columns"),
        (b"id,question,answer\n1,a,b\n1,c,d\n", "q:3: the id '1' is also at .*q:2"),
        (b'{"question": "a", "answer": "b"}\n{"question": \n', "q:2: not valid JSON"),
        (b"question,answer\n", "holds no questions"),
        (b"\x89PNG\0\xff", "neither JSON nor CSV"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(data, cause):
    Path("q").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        load_tasks("q")


def test_a_question_that_cannot_be_asked_or_graded_is_refused_by_name(caplog):
    jsonl("set/metadata.level1.jsonl")
    Path("secret").write_text("s")
    Path("set/out").symlink_to("../secret")
    Path("set/alias").symlink_to("metadata.jsonl")
    files = dict.fromkeys(["../secret", "..\\secret", str(Path("secret").resolve()), "out"], "lies outside")
    files |= dict.fromkeys(["metadata.jsonl", "alias", "metadata.level1.jsonl"], "holds the answers")
    files |= {"gone": "not a file", ".": "not a file"}
    answers = [("?", "hidden"), (None, "no answer"), ("Infinity", "not finite"), (["a", "b"], "several")]
    rows = [gaia(f"f{n}", file=name) for n, name in enumerate(files)]
    rows += [gaia(f"a{n}", answer) for n, (answer, _) in enumerate(answers)]
    *tasks, fine = load_tasks(jsonl("set/metadata.jsonl", *rows, gaia("fine", "1,234")))
    for task, cause in zip(tasks, [*files.values(), *(cause for _, cause in answers)], strict=True):
        assert f": {task.name}: " in task.refusal and cause in task.refusal
    assert not fine.refusal and "'1,234' is graded as a list" in caplog.text
    Path("q.csv").write_text("question;answer\nHalf of 5?;2,5\n")
    assert "may be a number with a comma" in load_tasks("q.csv")[0].refusal


def test_gaias_layout_is_read_once_from_a_cache_beside_other_tasks():
    from pyarrow import Table, parquet

    rows = [gaia("a", file="data.txt") | {"solution": ["x = 4", "final_answer(x)"]}, gaia("b", level=2)]
    folder, blobs = Path("all/repo/snapshots/abc/2023/validation"), Path("all/repo/blobs")
    jsonl(blobs / "1", *rows)
    parquet.write_table(Table.from_pylist([row | {"Level": str(row["Level"])} for row in rows]), blobs / "2")
    (blobs / "3").write_text("4")
    folder.mkdir(parents=True)
    for blob, name in enumerate(["metadata.jsonl", "metadata.parquet", "data.txt"], 1):
        (folder / name).symlink_to(f"../../../../blobs/{blob}")
    write_task("all/terminal")
    jsonl("all/metadata.jsonl", {"task": "terminal", "author": "none"})
    a, b, terminal = load_tasks("all")
    assert (a.name, b.name, terminal.kind) == ("a", "b", "terminal")
    assert meaning(folder) == meaning(folder / "metadata.parquet") == meaning(folder / "metadata.jsonl")
    assert (a.question.file.name, a.question.solution) == ("data.txt", ("x = 4", "final_answer(x)"))
    assert a.instruction.endswith("data.txt") and "SECRET" not in a.model_dump_json()
    # A node gets the attachment and nothing else.
    for task, names in ((a, ["data.txt"]), (b, [])):
        (shelf := Path(task.name).resolve()).mkdir()
        with parcels.of_task(task, built_in=True).pack() as archive:
            parcels.unpack(archive, shelf)
        assert [path.name for path in shelf.iterdir()] == names
    assert parcels.moved(a, Path("a")).question.file.read_text() == "4"
    (blobs / "3").write_text("5")
    assert [new.digest == old.digest for new, old in zip(load_tasks(folder), (a, b), strict=True)] == [0, 1]
    jsonl("all/test/metadata.jsonl", gaia("b", "?"))
    assert "test/metadata.jsonl/b" in [task.name for task in load_tasks("all")]


@pytest.mark.parametrize(
    ("truth", "given", "scores"),
    [
        ("1000", ["$1,000"], (1, 1)),
        ("a, 2", [["A", 2.0]], (1, 1)),
        ("possible", ["impossible"], (0, 1)),
        ("Zoe\u0308", ["Zoe\u0308"], (1, 1)),
        ("4", [5, 4], (0, 0)),
        ("4", [None, 4], (1, 1)),
        ("-", [], (0, 0)),
    ],
)
async def test_the_first_answer_is_graded(truth, given, scores):
    (task,) = load_tasks(jsonl("q.jsonl", {"question": "?", "answer": truth}))
    environment = QuestionEnvironment(task)
    for answer in given:
        await environment.call("final_answer", {"answer": answer})
    found = {score.name: score.value for score in await environment.grade()}
    assert (found["reward"], found["close_call"]) == scores


def test_the_commands_take_a_question_file():
    file = str(jsonl("q.jsonl", *ROWS, {"question": "Hidden?", "answer": "?", "level": 3}))
    levels = evaluate(file).breakdown["level"]
    assert {level: (it.passed, it.errors) for level, it in levels.items()} == {
        "1": (1, 0),
        "2": (2, 0),
        "3": (1, 1),
    }
    assert evaluate(file, "nop", "nop").mean == 0
    assert "gave no answer" in {score.explanation for each in stored("nop") for score in each.scores}
    built = prebuild(file, load_recipe(None).sandbox)
    assert (built.cached + built.built, built.failed, built.left) == (4, 1, 0)
    with pytest.raises(InputError, match="'question' has no shell"):
        open_shell(file, load_recipe(None), print, user=None, solve=False, grade=False)
