"""`python -m caffe COMMAND`, which is also how the caffe program runs these commands."""

import sys

from .commands import main

sys.exit(main(sys.argv[1:]))
