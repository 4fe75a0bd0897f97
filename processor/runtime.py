"""How the `tarry` command sets up its process. A program that embeds the engine keeps its own ways."""

import ctypes
import gc
import os

#: glibc's M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD. It would keep a heap for each thread, and return a
#: batch's buffers to the system only to ask for them again.
_MALLOC_OPTIONS = {-8: 1, -3: 32 << 20, -1: 64 << 20}
#: More than a batch of messages or requests has alive, so that the collector seldom looks through those.
_YOUNG_OBJECTS = 100_000


def before_imports() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start threads that spin and are never used.
    gc.disable()  # Imports make many objects and no garbage.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)


def after_imports() -> None:
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.enable()
