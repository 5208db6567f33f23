"""`python -m pontryagin`, which is also how `torchrun -m pontryagin` starts the command."""

from pontryagin.cli.main import main

main()
