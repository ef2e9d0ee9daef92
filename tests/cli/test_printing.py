"""Tables for people."""

from shellcamp.cli.printing import print_table


def test_off_a_terminal_columns_line_up_and_no_cell_is_folded_or_acted_on(capsys):
    print_table(("task", "note"), [("日本", "x" * 2000), ("\x1b[1m", None), ("a", "")])
    assert capsys.readouterr().out.splitlines() == [
        "task     note",
        "日本     " + "x" * 2000,
        "\\x1b[1m  None",
        "a",
    ]
