"""Questions are read from files as people save them, and their answers are matched."""

import csv
import datetime
import io
import json
import random
from pathlib import Path

import openpyxl
import pytest

from shellcamp import InputError, load_recipe, load_tasks
from shellcamp.bridges.shell import open_shell
from shellcamp.environments.question import gaia_matching
from shellcamp.environments.question.environment import QuestionEnvironment
from shellcamp.environments.question.matching import is_right, matches
from shellcamp.factory.prebuild import prebuild
from shellcamp.factory.sets.copies import copy_with_evidence
from shellcamp.rollout.ray import bundles
from tests.support.evaluation import evaluate, stored
from tests.support.files import write_jsonl
from tests.support.tasks import write_task

ROWS = [
    {"question": 'How many "legs"; in all,\nhave 3 cats?', "answer": 12, "level": 1},
    {"question": "Which café?", "answer": "Zoë, or none", "level": 2},
    {"question": "Half of 5?", "answer": 2.5, "level": 2},
    {"question": "Is it so?", "answer": False, "level": 3},
]


def gaia(name, answer="4", file="", level=1):
    row = {"task_id": name, "Question": f"What is {name}?", "Level": level, "Final answer": answer}
    return row | {"file_name": file, "Annotator Metadata": {"Steps": "It is SECRET."}, "Why": "SECRET"}


def meaning(source):
    return sorted((t.name, t.digest, t.instruction, repr(t.metadata), t.refusal) for t in load_tasks(source))


def test_matching_gives_the_verdicts_that_gaias_scorer_gave():
    """Recorded by benchmarks/gaia_matching.py --cases 400 --seed 1."""
    cases = list(map(json.loads, Path(__file__).with_name("gaia_verdicts.jsonl").read_text().splitlines()))
    assert len(cases) == 400 and len({tuple(case[2:]) for case in cases}) == 3
    for answer, truth, *verdicts in cases:
        assert [gaia_matching.matches(answer, truth), gaia_matching.is_close(answer, truth)] == verdicts


VERDICTS = {  # A true answer, the answers that are right, and those that are wrong.
    "1/2": (["1 / 2", "0.5", r"$\frac{1}{2}$"], ["12", "1.2", "1:2", "2/1"]),
    "-3/4": (["\u22123/4", "-0.75"], ["3/4", "-34"]),
    "6/8": (["6/8."], ["3/4", "0.75"]),
    "3.1.4": (["3.1.4."], ["31.4", "314", "3.14"]),
    "C++": (["c++", "`C++`"], ["C", "C#", "C+"]),
    "12345678901234567890": (
        ["12,345,678,901,234,567,890"],
        ["12345678901234567000", "1.2345678901234567e19"],
    ),
    "1,200": (["1200", "1 200", "1200.0", "$1,200", "1.2e3"], ["1.2", "1,2", "12,00"]),
    "25": (["25.", "**25**", r"\boxed{25}", "25%"], ["2,5", "2 5", "-25", "25!", "25 or 26", ""]),
    "2.5": (["2,5", "2.50", "5/2"], ["25", "2, 5"]),
    "$5": (["5", "$5.00"], ["€5", "5%", "-$5"]),
    "2,5": (["2.5", "2, 5"], ["25", "2,05", "5,2"]),
    "1,200; 3": (["1200, 3", "1,200, 3"], ["1200", "3, 1200", "12003"]),
    "a, b": (["A,B", "a; b", "'a', 'b'"], ["b, a", "ab", "a, b, c", "a"]),
    "15/03/2024": (["2024-03-15", "March 15, 2024", "15.03.2024"], ["2024-03-16", "15032024"]),
    "01/02/2024": (["01/02/2024"], ["2024-02-01", "2024-01-02", "02/01/2024"]),
    "10:30": (["10:30"], ["1030", "10.30"]),
    "St. Louis": (["st louis", '"St. Louis."'], ["Louis", "not St. Louis"]),
    "U.S.A.": (["USA", "u.s.a"], ["US"]),
    "X-ray": (["x ray"], ["x"]),
    "x-y": (["x - y"], ["xy", "x+y", "x y"]),
    "5 km": (["5km"], ["5 m", "0.5 km", "-5 km"]),
    "x²": (["X²"], ["x2", "x"]),
    "O'Neil": (["o\u2019neil"], ["Neil"]),
    "Straße": (["STRASSE"], ["Strafe"]),
    "ls -R": (["`ls  -R`"], ["ls -r", "ls R"]),
    "cd ..": (["cd .."], ["cd .", "cd"]),
    ".bashrc": ([".bashrc"], ["bashrc"]),
    "(1,2]": (["(1, 2]"], ["[1,2]", "1,2"]),
    "<": (["<"], [">", ".", "<="]),
    "NaN": (["nan"], ["0", "Infinity"]),
    "Infinity": (["infinity"], ["anything", "-Infinity", "1e999999999"]),
}


@pytest.mark.parametrize("truth", VERDICTS)
def test_the_careful_rule_overlooks_only_how_an_answer_is_typed(truth):
    right, wrong = VERDICTS[truth]
    (task,) = load_tasks(write_jsonl("q.jsonl", {"question": "?", "answer": truth}))
    assert [answer for answer in [truth, *right, *wrong] if is_right(answer, task.question)] == [
        truth,
        *right,
    ]


def test_any_text_matches_itself_and_no_two_integers_match():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("01 ,;.-+/eE$%'\"*`()ax٤", k=rng.randint(1, 7)))
        assert matches(text, text) and not matches(text + " z", text)
        number = rng.randint(-(10**30), 10**30) // 10 ** rng.randint(0, 30)
        assert matches(f"{number:,}", str(number)) and not matches(f"{number + 1:,}", str(number))


def test_only_gaias_layout_is_graded_by_gaias_rules_and_a_copy_keeps_its_rule():
    rows = gaia("a", "1/2"), gaia("b", "1/2", level=None)
    plain = {"task_id": "c", "question": "?", "answer": "1/2", "level": 1}
    tasks = [*load_tasks(write_jsonl("gaia.jsonl", *rows)), *load_tasks(write_jsonl("plain.jsonl", plain))]
    assert [is_right("12", task.question) for task in tasks] == [True, True, False]
    for task in tasks:
        copy_with_evidence(task, Path(task.name))
        assert load_tasks(task.name)[0].question == task.question


CITIES = ["Rome", "Lima", "Oslo"]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": CITIES, "answer": 1},
        {"choices": CITIES, "answer": "lima"},
        {"Options": json.dumps(CITIES), "answer": "(B)"},
        {"options": repr(CITIES), "answer": "B. Lima"},
        {"options": "Rome | Lima | Oslo", "answer": "b"},
        {"options": ["A)Rome", "B)Lima", "C)Oslo"], "answer": "B"},
        {"options": dict(zip("abc", CITIES, strict=True)), "answer": "B"},
        {"choices": {"text": CITIES, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"choices": [{"text": city} for city in CITIES], "answer": "B"},
        {"A": "Rome", "B": "Lima", "C": "Oslo", "D": "", "y": "SECRET", "answer": "B"},
        {"Option A": "Rome", "Option B": "Lima", "Option C": "Oslo", "Correct answer": "Lima"},
        {"choice_1": "Rome", "choice_2": "Lima", "choice_3": "Oslo", "answer": 2},
    ],
)
def test_choices_are_asked_and_may_be_named_by_letter_or_text(row):
    (task,) = load_tasks(write_jsonl("q.jsonl", {"question": "In Peru?"} | row))
    wanted = "In Peru?\n\nA. Rome\nB. Lima\nC. Oslo\n\nAnswer with the letter of the right choice."
    assert task.instruction == wanted
    right = ["B", "b.", "(B)", "Option B", "Lima", "B) Lima", "B: lima"]
    wrong = ["A", "Rome", "B. Rome", "A. Lima", "A, B", "B or C", "1", "2"]
    assert [answer for answer in right + wrong if is_right(answer, task.question)] == right
    copy_with_evidence(task, Path("copy"))
    assert meaning("copy") == meaning("q.jsonl")


def test_the_whole_file_decides_how_answers_name_choices():
    def letters(answers, **columns):
        rows = ({"question": f"{n}?", "answer": answer} | columns for n, answer in enumerate(answers))
        tasks = load_tasks(write_jsonl("q.jsonl", *rows))
        return [task.refusal.rpartition("; ")[2] if task.refusal else task.question.answer for task in tasks]

    assert letters([1, 3], choices=CITIES) == ["A", "C"]
    assert letters([0, 1], choices=["1", "2", "4"]) == ["A", "B"]
    assert letters([4, 1], choices=["1", "2", "4"]) == ["C", "A"]
    assert letters([2], A="x", B="y", C="z") == ["give its letter"]
    assert letters(["A", "E", "A, C"], choices=CITIES) == ["A", "give one of their letters", "A, C"]
    assert letters([5, 6, 3], a=2, b=3) == ["5", "6", "3"]
    assert letters(["Rome"], distractor1="Lima", distractor2="Oslo") == ["C"]
    same = [{"question": "Which?", "choices": choices, "answer": "A"} for choices in (CITIES, CITIES[::-1])]
    assert len(load_tasks(write_jsonl("q.jsonl", *same))) == 2


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"question": "Who?", "Context": "Ann ran.", "instruction": "Be brief."}, "Be brief.|Ann ran.|Who?"),
        ({"question": "Who?", "passage": ["Ann ran.", "Bo sat."]}, "Ann ran.|Bo sat.|Who?"),
        ({"question": "Who?", "context": {"é": [1]}}, '{"é": [1]}|Who?'),
        ({"instruction": "Add 1 to it.", "input": "1"}, "Add 1 to it.|1"),
        ({"instruction": "Add 1 to 1.", "input": ""}, "Add 1 to 1."),
        ({"question": "Sort these.", "input": "b a"}, "Sort these.|b a"),
        ({"question": "Who ran?", "prompt": "Say: Who ran?"}, "Say: Who ran?"),
        ({"question": "Who?", "query": "SELECT secret", "explanation": "SECRET"}, "Who?"),
        ({"question": "Who?", "choices": "Ann or Bo"}, "Who?|Choices: Ann or Bo"),
    ],
)
def test_a_question_is_asked_with_its_context(row, asked):
    (task,) = load_tasks(write_jsonl("q.jsonl", row | {"answer": "Ann"}))
    assert (task.instruction, task.refusal) == (asked.replace("|", "\n\n"), None)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (
            ["2,5", "1.234,5", "1,200", "1.200", "1, 2", "1.2.3"],
            ["2.5", "1234.5", "1.200", "1200", "1, 2", "1.2.3"],
        ),
        (["2.5", "1,200", "1.200"], ["2.5", "1,200", "1.200"]),
        (["1,200", "7"], [None, "7"]),
    ],
)
def test_a_files_plain_numbers_show_its_decimal_mark(written, read):
    Path("q.csv").write_text(
        "question;answer\n" + "".join(f"{n}?;{text}\n" for n, text in enumerate(written))
    )
    tasks = load_tasks("q.csv")
    assert [task.question and task.question.answer for task in tasks] == read
    assert all(task.question or "may mark decimals or thousands" in task.refusal for task in tasks)


def test_a_workbook_reads_as_the_clean_file():
    book = openpyxl.Workbook()
    book.active.append(["A cover"])
    for title, rows in (("one", ROWS[:2]), ("two", ROWS[2:]), ("hidden", [{"question": "a", "answer": "b"}])):
        sheet = book.create_sheet(title)
        for cells in (["Quiz"], [], [None, *rows[0]], *([None, *row.values()] for row in rows)):
            sheet.append(cells)
    sheet.sheet_state = "hidden"
    Path("set").mkdir()
    book.save("set/questions.xlsx")
    assert meaning("set") == meaning(write_jsonl("clean.jsonl", *ROWS))
    Path("cut.xlsx").write_bytes(Path("set/questions.xlsx").read_bytes()[:900])
    with pytest.raises(InputError, match=r"cut\.xlsx: cannot be read as a workbook"):
        load_tasks("cut.xlsx")


def test_a_workbooks_cells_read_as_they_are_shown_or_are_refused():
    day, book = datetime.date(2024, 1, 2), openpyxl.Workbook()
    cells = [(0.1 + 0.2, "General"), (0.07, "0%"), (day, "dd/mm/yyyy"), (datetime.time(9, 5), "h:mm")]
    book.active.append(["question", "answer"])
    for number, (value, style) in enumerate([*cells, (day, "d-mmm"), ("#DIV/0!", "0"), ("=1+1", "0")], 2):
        book.active.append([f"{number}?", value])
        book.active.cell(number, 2).number_format = style
    book.save("q.xlsx")
    book.active["C1"], book.active["C2"], book.active["D1"], book.active["D3"] = (
        "level",
        "#N/A",
        "context",
        "#N/A",
    )
    book.save("more.xlsx")
    labelled, in_context, *_ = load_tasks("more.xlsx")
    assert (labelled.metadata, labelled.refusal) == ({}, None) and "D3 holds the error" in in_context.refusal
    *read, half, error, formula = load_tasks("q.xlsx")
    assert [task.question.answer for task in read] == ["0.3", "7%", "2024-01-02", "9:05"]
    assert "B6 holds a part of a date" in half.refusal and "#DIV/0!" in error.refusal
    assert "sheet 'Sheet', row 8" in formula.refusal and "has no answer" in formula.refusal


def test_files_saved_in_any_way_read_as_the_clean_one():
    clean, rng = meaning(write_jsonl("clean.jsonl", *ROWS)), random.Random(0)
    assert len(clean) == 4 and not any(row[-1] for row in clean)
    for _ in range(120):
        case, rows = rng.choice([str.upper, str.title, " {} ".format]), rng.sample(ROWS, len(ROWS))
        rows = [{case(key): value for key, value in row.items()} for row in rows]
        if delimiter := rng.choice([",", ";", "\t", None]):
            out = io.StringIO(newline="")
            out.write(rng.choice(["", "\n", "Quiz\n" * 30, "[Draft] Quiz,\n", "{v2}\n", '"Quiz\n', "[1]\n"]))
            writer = csv.writer(out, delimiter=delimiter, lineterminator=rng.choice(["\n", "\n\n"]))
            writer.writerows([rows[0], *(row.values() for row in rows), [""] * 3])
            text = out.getvalue() + rng.choice(["", "```\n", f"{delimiter * 2}8\n"])
        else:
            lines = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
            text = rng.choice([lines, json.dumps(rows, indent=1)])
            text = rng.choice(["\n{}", "// Exported\n# today\n{}", "```json\n{}\n```\n"]).format(text)
        text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        Path("saved").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
        assert meaning("saved") == clean, text


def test_other_columns_are_never_taken_for_the_answer_or_dropped_unseen(caplog):
    from pyarrow import array, parquet, table

    Path("q.csv").write_text("question,answer,output,Choices\na,,a guess,\nb,1,2,x or y\n,3,,\n,4,,\n")
    tasks = load_tasks("q.csv")
    assert [task.question and task.question.answer for task in tasks] == [None, "1", None, None]
    assert len({task.name for task in tasks}) == 4 and tasks[1].instruction.endswith("x or y")
    write_jsonl("both/questions.jsonl", *ROWS).with_suffix(".csv").write_text("question,answer\na,b\n")
    assert len(load_tasks("both")) == 4 and "left out both/questions.csv" in caplog.text
    worked = write_jsonl("q.jsonl", {"question": "?", "answer": "2 * 600 = <<2*600=1200>>1,200\n#### 1,200"})
    prose = write_jsonl("prose.jsonl", {"problem": "?", "solution": "Let $x$ be 2.", "answer": 2})
    own = write_jsonl("own.jsonl", {"question": "?", "solution": "guess(2)", "answer": 2})
    assert load_tasks(own)[0].question.solution == ("guess(2)",)
    assert load_tasks(prose)[0].question.solution == () and "solutions are left out" in caplog.text
    steps = write_jsonl("steps.jsonl", {"question": "?", "solution": ["Add 2 and 3.", "So 5."], "answer": 5})
    assert load_tasks(steps)[0].question.solution == ()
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
        (b"question,answer\ncaf\x81,b\n", "q: byte 19 is not UTF-8"),
        (b"\xd0\xcf\x11\xe0", "save it as .xlsx or CSV"),
        (b"question,answer,Answer\na,b,c\n", "two columns"),
        (b"question,answer,answer\na,b,c\n", "two columns"),
        (b"id,question,answer\n1,a,b\n1,c,d\n", "q:3: the id '1' is also at .*q:2"),
        (b'{"question": "a", "answer": "b"}\n{"question": \n', "q:2: not valid JSON"),
        (b"question,answer\n", "holds no questions"),
        (b"\x89PNG\0\xff", "neither JSON nor a table"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(data, cause):
    Path("q").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        load_tasks("q")


def test_a_question_that_cannot_be_asked_or_graded_is_refused_by_name():
    write_jsonl("set/metadata.level1.jsonl")
    Path("secret").write_text("s")
    Path("set/out").symlink_to("../secret")
    Path("set/alias").symlink_to("metadata.jsonl")
    files = dict.fromkeys(["../secret", "..\\secret", str(Path("secret").resolve()), "out"], "lies outside")
    files |= dict.fromkeys(["metadata.jsonl", "alias", "metadata.level1.jsonl"], "holds the answers")
    files |= {"gone": "not a file", ".": "not a file"}
    answers = [("?", "hidden"), (None, "no answer"), ("Infinity", "not finite"), (["a", "b"], "several")]
    rows = [gaia(f"f{n}", file=name) for n, name in enumerate(files)]
    rows += [gaia(f"a{n}", answer) for n, (answer, _) in enumerate(answers)]
    *tasks, fine = load_tasks(write_jsonl("set/metadata.jsonl", *rows, gaia("fine", "1,234")))
    for task, cause in zip(tasks, [*files.values(), *(cause for _, cause in answers)], strict=True):
        assert f": {task.name}: " in task.refusal and cause in task.refusal
    assert not fine.refusal
    (pictured,) = load_tasks(
        write_jsonl("q.jsonl", {"question": "What is this?", "answer": "a", "image": "a.png"})
    )
    assert "has an image" in pictured.refusal


def test_gaias_layout_is_read_once_from_a_cache_beside_other_tasks():
    from pyarrow import Table, parquet

    rows = [gaia("a", file="data.txt") | {"solution": ["x = 4", "final_answer(x)"]}, gaia("b", level=2)]
    folder, blobs = Path("all/repo/snapshots/abc/2023/validation"), Path("all/repo/blobs")
    write_jsonl(blobs / "1", *rows)
    parquet.write_table(Table.from_pylist([row | {"Level": str(row["Level"])} for row in rows]), blobs / "2")
    (blobs / "3").write_text("4")
    folder.mkdir(parents=True)
    for blob, name in enumerate(["metadata.jsonl", "metadata.parquet", "data.txt"], 1):
        (folder / name).symlink_to(f"../../../../blobs/{blob}")
    write_task("all/terminal")
    write_jsonl("all/metadata.jsonl", {"task": "terminal", "author": "none"})
    a, b, terminal = load_tasks("all")
    assert (a.name, b.name, terminal.kind) == ("a", "b", "terminal")
    assert meaning(folder) == meaning(folder / "metadata.parquet") == meaning(folder / "metadata.jsonl")
    assert (a.question.file.name, a.question.solution) == ("data.txt", ("x = 4", "final_answer(x)"))
    assert a.instruction.endswith("data.txt") and "SECRET" not in a.model_dump_json()
    # A node gets the attachment and nothing else.
    for task, names in ((a, ["data.txt"]), (b, [])):
        (shelf := Path(task.name).resolve()).mkdir()
        with bundles.of_task(task, built_in=True).pack() as archive:
            bundles.unpack(archive, shelf)
        assert [path.name for path in shelf.iterdir()] == names
    assert bundles.moved(a, Path("a")).question.file.read_text() == "4"
    (blobs / "3").write_text("5")
    assert [new.digest == old.digest for new, old in zip(load_tasks(folder), (a, b), strict=True)] == [0, 1]
    write_jsonl("all/test/metadata.jsonl", gaia("b", "?"))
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
    (task,) = load_tasks(write_jsonl("q.jsonl", {"question": "?", "answer": truth}))
    environment = QuestionEnvironment(task)
    for answer in given:
        await environment.call("final_answer", {"answer": answer})
    found = {score.name: score.value for score in await environment.grade()}
    assert (found["reward"], found["close_call"]) == scores


@pytest.mark.heavy
def test_the_commands_take_a_question_file():
    file = str(write_jsonl("q.jsonl", *ROWS, {"question": "Hidden?", "answer": "?", "level": 3}))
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
