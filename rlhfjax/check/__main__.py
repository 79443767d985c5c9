import sys

from rlhfjax.check import main

sys.exit(main(sys.argv[1:]))
