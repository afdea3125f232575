"""Check the installation: run each attention back end on this machine's device, against the formula."""

import argparse
import collections
import shutil

from longformer_jax.errors import real_number

_EXTRAS = (
    "The cuda extra needs driver 580 and a Turing card or newer (see nvidia-smi); with an older driver or card, "
    "install the cuda12 extra instead."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for each run on the device (default: 60)")
    parser.epilog = "The exit status is 1 if a back end is wrong, crashes or hangs."


def run(arguments: argparse.Namespace) -> int:
    from longformer_jax.attention.selfcheck import children

    timeout = children.TIMEOUT_SECONDS if arguments.timeout is None else real_number("--timeout", arguments.timeout, 1)
    print(", ".join(f"{name} {version}" for name, version in children.versions().items()), flush=True)
    try:
        devices = children.Child([], timeout).answer()
    except children.ChildError as error:
        print(f"JAX could not list its devices ({error}). {_EXTRAS}")
        return 1
    counts: collections.Counter[str] = collections.Counter(devices["kinds"])
    kinds = ", ".join(f"{count} x {kind}" for kind, count in counts.items())
    print(f"Devices: {kinds} ({devices['runtime']})")
    if devices["platform"] == "cpu" and shutil.which("nvidia-smi"):
        print(f"An NVIDIA driver is installed, but JAX sees no card. {_EXTRAS} Unset JAX_PLATFORMS too.")

    print("\nOutputs and gradients against the formula, and the time of both passes at length 4,096:", flush=True)
    results = {}
    for name, obstacle in devices["obstacles"].items():
        trial = children.Trial("unavailable", obstacle) if obstacle else children.Child([name], timeout).trial()
        results[name] = trial
        time = "" if trial.milliseconds is None else f"{trial.milliseconds:,.2f} ms, "
        print(f"  {name:9}{trial.status:13}{time}{trial.detail}", flush=True)
    times = {name: trial.milliseconds for name, trial in results.items() if trial.milliseconds is not None}
    passed = sorted(times, key=times.__getitem__)
    print(f"\nThe fastest that passed is {passed[0]}." if passed else "\nNo back end passed.")
    return int(any(trial.failed for trial in results.values()))
