from tropc.cli.main import main

main()
