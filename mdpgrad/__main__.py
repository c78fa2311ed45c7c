from mdpgrad.cli.commands import main

main()
