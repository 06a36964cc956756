from oversub.cli import main

main(as_module=True)
