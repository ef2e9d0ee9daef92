"""The command line. It parses options and prints results, and the other packages do the work.

`main.py` lists the commands, and `options.py` declares the options that they share. Each other module holds
some related commands, together with the functions that print their results for people.

A command imports the code behind it only when it starts, so that `--help` stays quick. Its docstring is
its help, from which `scripts/cli_reference.py` also writes docs/cli.md.
"""
