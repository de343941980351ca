from holdkeeper.cli import main

main()
