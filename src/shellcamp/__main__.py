"""`python -m shellcamp` is the same as the command `shellcamp`."""

from shellcamp.cli.main import main

main()
