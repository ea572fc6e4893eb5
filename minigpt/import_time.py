"""The time at which minigpt was first imported. A forked child inherits it along with the loaded code."""

import time

IMPORT_TIME = time.time()
