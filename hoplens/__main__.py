from hoplens.cli import main

main()
