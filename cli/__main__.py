from prefix_ledger.cli.main import main

main()
