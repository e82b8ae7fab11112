from srmc.cli.main import run

run()
