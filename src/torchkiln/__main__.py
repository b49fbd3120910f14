from torchkiln.cli.program import main

main()
