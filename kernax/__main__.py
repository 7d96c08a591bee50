from kernax.cli.main import main

main()
