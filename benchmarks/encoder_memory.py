"""Compiles a base-size MLM training step of 4 x 4,096 tokens for a GPU, and checks its memory.

    JAX_PLATFORMS=cpu python -m benchmarks.encoder_memory [--card l4]

Needs the cross-compile extra but not the card. Nothing is run. The exit status is 1 if a target is missed.
"""

import argparse
import sys

import jax

from benchmarks.cards import CARDS, card_mesh
from benchmarks.encoder_workloads import mlm_program
from longformer_jax.training.micro_batch import fit_step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--card", choices=CARDS, default="l4")
    mesh = card_mesh(parser.parse_args().card)
    print(f"jax {jax.__version__}, {mesh.devices.flat[0].device_kind}")
    missed = False
    for remat, most in ((False, 12), (True, 6)):
        program, batch = mlm_program(mesh, rows=4, remat=remat, micro_batch_size=4)
        gigabytes = fit_step(program, batch, device_bytes=0).memory / 1e9
        verdict = "met" if gigabytes <= most else "MISSED"
        print(f"{program.dtype}, remat={remat}: {gigabytes:.2f} GB, at most {most}: {verdict}", flush=True)
        missed |= gigabytes > most
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
