from shmbridge.cli.main import main

main()
