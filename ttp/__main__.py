from ttp.cli.main import main

main(prog_name="ttp")
