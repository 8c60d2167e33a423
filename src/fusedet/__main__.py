from fusedet.cli import main

main()
