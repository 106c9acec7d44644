"""How many threads torch uses for our work, set for the calling thread alone."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_IMPORTING_PROCESS = os.getpid()
# `torch.set_num_threads` also sets the count that every later thread starts with and keeps. The
# libraries beneath it have a count for each thread, which it sets as these calls do.
_LIBRARIES = ctypes.CDLL(torch._C.__file__)
_set_openmp = getattr(_LIBRARIES, "omp_set_num_threads", torch.set_num_threads)
_set_mkl = getattr(_LIBRARIES, "MKL_Set_Num_Threads_Local", int)  # It returns the earlier count.


@contextmanager
def limited_threads(is_small: bool) -> Iterator[None]:
    """Run small work on one thread, and all work in a forked worker.

    Idle threads spin, so that beside one busy core a small fit would take 40 times as long. And
    after a fork, GNU OpenMP would wait for ever for the parent's threads.
    """
    before = torch.get_num_threads()
    if before == 1 or not (is_small or os.getpid() != _IMPORTING_PROCESS):
        yield
        return
    of_mkl = _set_mkl(1)
    try:
        _set_openmp(1)
        yield
    finally:
        _set_openmp(before)
        _set_mkl(of_mkl)
