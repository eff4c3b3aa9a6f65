from kgfast.cli import run

run()
