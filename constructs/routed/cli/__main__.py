"""`python -m routed.cli`."""

from routed.cli.main import main

main()
