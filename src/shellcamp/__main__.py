from shellcamp.cli.main import main

main()
