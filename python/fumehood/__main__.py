"""`python -m fumehood` is the `fumehood` command."""

import os
import sys

from ._binary import find

os.execv(find(), ["fumehood", *sys.argv[1:]])
