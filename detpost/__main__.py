from detpost.cli.main import run

run()
