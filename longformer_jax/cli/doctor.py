"""Check the installation: run each attention back end on this machine's device, against the reference."""

import argparse
import collections
import shutil

from longformer_jax.errors import real_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for each back end (default: 300)")
    parser.epilog = "The exit status is 1 if a back end is wrong, crashes or hangs."


def run(arguments: argparse.Namespace) -> int:
    from longformer_jax.training import trials

    timeout = trials.TIMEOUT_SECONDS if arguments.timeout is None else real_number("--timeout", arguments.timeout, 1)
    print(", ".join(f"{name} {version}" for name, version in trials.versions().items()), flush=True)
    try:
        devices = trials.describe_devices(timeout)
    except trials.ChildError as error:
        print(f"JAX could not list its devices ({error}).")
        return 1
    kinds = ", ".join(f"{count} x {kind}" for kind, count in collections.Counter(devices["kinds"]).items())
    print(f"Devices: {kinds} ({devices['runtime']})")
    if devices["platform"] == "cpu" and shutil.which("nvidia-smi"):
        print("An NVIDIA driver is installed, but JAX sees no card. Install the cuda extra, and unset JAX_PLATFORMS.")

    print("\nOutputs and gradients against the reference, and the time of both passes at length 4,096:", flush=True)
    results = {}
    for name in devices["obstacles"]:
        trial = results[name] = trials.try_backend(name, devices, timeout)
        time = "" if trial.milliseconds is None else f"{trial.milliseconds:,.2f} ms, "
        print(f"  {name:9}{trial.status:13}{time}{trial.detail}", flush=True)
    passed = trials.fastest_first(results)
    print(f"\nThe fastest that passed is {passed[0]}." if passed else "\nNo back end passed.")
    return int(any(trial.failed for trial in results.values()))
