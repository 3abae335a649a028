"""`python -m routed.work`, which needs only a function's built assets and botocore."""

import sys

from routed.work.command import main

sys.exit(main(sys.argv[1:]))
