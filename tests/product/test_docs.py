"""The manual's links lead somewhere, and its commands and recipe keys are those of the code."""

import re
from pathlib import Path

import pytest

from scripts import cli_reference, recipe_reference
from shellcamp import load_recipe
from shellcamp.recipe.keys import all_keys
from tests.support.files import ROOT

README, RECIPES = ROOT / "README.md", ROOT / "docs/recipes.md"
PAGES = {path: path.read_text() for path in (README, *sorted(ROOT.glob("docs/*.md")))}
OPTIONS = {
    name: {"--help", "-h", *(flag for each in command.params for flag in each.opts)}
    for name, command in cli_reference.commands()
}
BLOCK = re.compile(r"^```.*?^```$|(?<=\n\n)(?: {4}[^\n]*\n)+", re.M | re.S)
SPAN = re.compile(r"`([^`]+)`")


def prose(text):
    return BLOCK.sub("", text)


def code(text):
    """The lines of code blocks, and the spans between backticks."""
    lines = "\n".join(BLOCK.findall(text)).replace("\\\n", " ").splitlines()
    return [" ".join(each.split()) for each in (*lines, *SPAN.findall(prose(text)))]


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(PAGES[page])):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(text):
    headings = re.findall(r"^#+ (.*)", prose(text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def command_faults(line):
    """Prose may leave out `shellcamp`, and `tasks`, before a command with an option."""
    line = line.partition(" # ")[0]
    if whole := re.search(r"(?<!from )(?<![\w/.-])shellcamp ([a-z].*)", line):
        line = whole[1]
    names = [name for name in OPTIONS if f"{line} ".startswith(f"{name} ")]
    if not whole:
        names = names or [name for name in OPTIONS if f"tasks {line} ".startswith(f"{name} ")]
    if not names:
        return [line] if whole and line not in ("tasks", "cache") else []
    own = re.split(r" (?:&&|\|\|?|;) ", re.sub(r"'[^']*'|\$\(.*\)", "", line))[0]
    return [flag for flag in re.findall(r" (--?[a-z][a-z-]*)", own) if flag not in OPTIONS[names[0]]]


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(PAGES.get(path, "")))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    assert PAGES.keys() - {path for path, _ in links(README)} == {README}


def test_pages_that_the_source_names_exist():
    files = [ROOT / "Makefile"]
    for folder in ("src", "benchmarks", "examples", "scripts"):
        files += [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".toml")]
    named = {ROOT / name for file in files for name in re.findall(r"\bdocs/[\w-]+\.md", file.read_text())}
    assert named and not named - PAGES.keys()


def test_every_recipe_key_has_a_description_in_whole_sentences():
    descriptions = {key: recipe_reference.description(table, name) for key, table, name in all_keys()}
    assert len(descriptions) > 150
    assert not [key for key, text in descriptions.items() if not re.fullmatch(r"[A-Z].{15,}\.", text)]


def test_the_reference_of_recipe_keys_is_current():
    assert PAGES[RECIPES] == recipe_reference.page(), "run scripts/recipe_reference.py"
    rows = re.findall(r"^\| `([\w.]+)`", PAGES[RECIPES], re.M)
    listed = {key.replace(".NAME", "").replace(".KIND", "") for key in rows}
    keys = {key.replace(".NAME", "") for key, _, _ in all_keys()}
    assert not keys - {key.rpartition(".")[0] for key in keys} - listed


def test_the_recipes_that_are_shown_are_valid():
    texts = [text for page, text in PAGES.items() if page.name != "campaigns.md"]
    blocks = [block for text in texts for block in re.findall(r"```toml\n(.*?)```", text, re.S)]
    assert blocks
    for block in blocks:
        Path("shown.toml").write_text(block)
        load_recipe("shown.toml")


def test_commands_options_and_make_targets_exist():
    lines = [(page.name, line) for page, text in PAGES.items() for line in code(text)]
    assert sum(line.startswith("shellcamp ") for _, line in lines) > 100
    assert not [(page, line, fault) for page, line in lines for fault in command_faults(line)]
    targets = {found[1] for _, line in lines if (found := re.match(r"make ([\w-]+)", line))}
    assert targets and not targets - {*re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)}


@pytest.mark.parametrize(
    ("line", "faults"),
    [
        ("shellcamp evaluate tasks", ["evaluate tasks"]),
        ("shellcamp tasks mine repo --limit 3", ["--limit"]),
        ("mine --limit 3", ["--limit"]),
        ("shellcamp report run -k 2", ["-k"]),
        ("shellcamp run my.toml --slurm job.sh && sbatch --wait job.sh # --any", []),
    ],
)
def test_a_wrong_command_is_found(line, faults):
    assert command_faults(line) == faults
