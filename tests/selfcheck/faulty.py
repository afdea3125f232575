"""A kernel for the CPU, which is the chunked loop with the fault that FAULT names. As a program, it is its trial."""

import dataclasses
import os
import signal
import sys
import time

import jax

from longformer_jax.attention import backends
from longformer_jax.attention.backends import chunked
from longformer_jax.attention.selfcheck import trial

BACKEND = backends.Backend(name="faulty", module="tests.selfcheck.faulty", is_kernel=True)

_ON_THE_DEVICE = {"crash": lambda: os.kill(os.getpid(), signal.SIGKILL), "hang": lambda: time.sleep(600)}


def forward(*arguments):
    if os.environ["FAULT"] == "no sine" and "'sin'" in repr(arguments[0].score_mod):
        arguments = (dataclasses.replace(arguments[0], score_mod=None), *arguments[1:])
    out, normalizer = chunked.forward(*arguments)
    if (fault := os.environ["FAULT"]) in _ON_THE_DEVICE:
        out = jax.pure_callback(lambda x: _ON_THE_DEVICE[fault]() or x, out, out)
    return 2 * out if fault == "wrong" else out, normalizer


PASSES = chunked.PASSES._replace(forward=forward)

if __name__ == "__main__":
    backends.BACKENDS.insert(0, BACKEND)
    trial.main(*sys.argv[1:])
