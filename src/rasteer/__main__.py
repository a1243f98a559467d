"""`python -m rasteer`, and `torchrun -m rasteer`."""

from rasteer.cli import main

main()
