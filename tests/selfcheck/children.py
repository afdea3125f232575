"""A script that stands in for the trial's process, where a card would be needed."""

import json
import sys

from longformer_jax.attention.selfcheck import children

_SCRIPT = f"""
import faulthandler, json, os, signal, sys, time
answers, log, seconds, *names = sys.argv[1:]
open(log, "a").write(json.dumps(names) + "\\n")
answer = json.loads(answers)[names[0].split("-")[0] if names else "devices"]
print("a library's chatter")
if answer == "no device":
    raise RuntimeError("CUDA_ERROR_DEVICE_UNAVAILABLE")
print({children.REACHED_THE_DEVICE!r}, flush=True)
if answer == "no memory":
    raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
if answer == "hang":
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    time.sleep(60)
if answer == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
if answer == "raise":
    raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS\\nand some context")
print(json.dumps(answer))
"""
PASSED = {"status": "passed", "detail": "close", "milliseconds": 1}
WRONG = {"status": "wrong", "detail": "the output is off by 0.5"}


def stand_in(monkeypatch, folder, **answers):
    """Sets what each back end's child answers, and gives a function that lists the children started since."""
    names = ("chunked", "triton", "mosaic")
    devices = {"platform": "gpu", "runtime": "cuda 13", "kinds": ["NVIDIA H100"] * 2, "obstacles": dict.fromkeys(names)}
    answers = {"devices": devices} | dict.fromkeys(names, PASSED) | answers
    log = folder / "children"
    log.write_text("")
    monkeypatch.setattr(children, "_COMMAND", (sys.executable, "-c", _SCRIPT, json.dumps(answers), str(log)))
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]
