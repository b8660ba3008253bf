"""The release, and when this process began to import it."""

import time

VERSION = "0.1.0"
IMPORTED_AT = time.time()
