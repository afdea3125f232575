"""The back end for TPUs, in Pallas's interpreter and lowered for a TPU. The shared suite runs on it too."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.splash_attention import (
    splash_attention_mask as masks,
    splash_attention_mask_info as infos,
)

import longformer_jax as lf
from benchmarks.tools.cards import absent_tpu, lowered_for_a_tpu
from benchmarks.tools.encoder_workloads import mlm_program
from longformer_jax.attention import backends
from longformer_jax.attention.backends.splash import Walk
from longformer_jax.attention.selfcheck import trial
from longformer_jax.training.config import split_stages
from longformer_jax.training.step import StageProgram
from tests.attention.cases import Case
from tests.attention.scored import Scored
from tests.needs import needs, slow

FEATURES = {"real": ((0, 300), (11, 277)), "segments": 3, "globals": ((0, 75, 299), (-1, 20, 290))}
CAPPED = {"score_mod": lambda _, *pair: lf.scores.soft_cap(2)(*pair), "sinks": True, "lse": True}


@pytest.mark.parametrize(
    "case",
    [
        Case(300, 150, causal=True, **FEATURES),
        slow(Case(300, (40, 9), heads=4, group=2, dilation=(1, 3, 1, 3), cached=131, dtype="bfloat16", **FEATURES)),
        slow(Case(1100, 1030, batch=1, heads=1)),  # the largest blocks
    ],
)
def test_a_cap_sinks_and_the_lse(case):
    Scored(case, **CAPPED).check("splash")


@pytest.mark.parametrize(("left", "right", "offset"), [(0, 0, 0), (129, 300, 0), (128, 0, 400), (2000, 2000, 5)])
@pytest.mark.parametrize("of_keys", [False, True])
def test_it_visits_the_blocks_that_jaxs_own_mask_does(left, right, offset, of_keys):
    mask = masks.MultiHeadMask([masks.LocalMask((512, 1024), (left, right), offset)])
    theirs, _ = (infos.process_mask_dkv if of_keys else infos.process_mask)(mask, (128, 128))

    def visits(info):
        at = np.nonzero(info.block_mask)
        return sorted(zip(at[2 if of_keys else 1], np.asarray(info.data_next)[at], strict=True))

    assert visits(Walk(left, right, offset, 128, 512, 1024).blocks(of_keys)) == visits(theirs)


def test_its_tables_grow_with_the_length_alone():
    assert Walk(256, 256, 0, 256, 2**20, 2**20).blocks().data_next.shape == (1, 2**12, 3)


def kernels_in(text):
    return set(re.findall(r'kernel_name = "splash_mha_([a-z]+)', text))


def both_passes(case, **options):
    def run(arrays, d_out):
        own = case.options() | case.token_arrays() | options
        out, pull_back = jax.vjp(lambda x: lf.banded_attention(**x, **own), arrays)
        return out, pull_back(d_out)

    return lowered_for_a_tpu(run, *case.shapes())


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float32")])
def test_a_tpu_gets_it_by_default(dtype):
    case = Case(300, 150, head_dim=64, dilation=(1, 2), dtype=dtype, **FEATURES)
    with jax.default_matmul_precision("highest"):
        text = both_passes(case, score_mod=lf.scores.soft_cap(9), sinks=np.zeros(2))
    assert kernels_in(text) == {"fwd", "dq", "dkv"}


@pytest.mark.parametrize(
    ("changes", "options", "lacked"),
    [
        ({"dropout": 0.1}, {}, "attention dropout"),
        slow({"bias": "h"}, {}, "bias"),
        slow({}, {"score_mod": lf.scores.alibi(2)}, "score_mod but a soft cap"),
    ],
)
def test_what_it_cannot_take_goes_to_chunked_with_one_line(changes, options, lacked, caplog):
    backends._log_once.cache_clear()
    case = dataclasses.replace(Case(64, 8), **changes)
    assert not kernels_in(both_passes(case, **options))
    assert caplog.messages == [
        f"Banded attention uses the slower chunked back end: the splash kernels take no {lacked}."
    ]
    with pytest.raises(ValueError, match=f"'splash' cannot run: the splash kernels take no {lacked}"):
        both_passes(case, **options, implementation="splash")


@pytest.mark.parametrize("task", [pytest.param("mlm", marks=needs("gate")), slow("char_lm")])
def test_the_whole_training_step_lowers_for_a_tpu(task):
    fields, mesh = {"num_hidden_layers": 1, "attn_logit_softcapping": 30.0, "attention_sinks": True}, absent_tpu()
    if task == "mlm":
        model = lf.LongformerConfig(**fields, attention_probs_dropout_prob=0.0, global_tokens="special")
        program, batch = mlm_program(mesh, 1, model=model)
    else:
        config = lf.load_config("enwik8")
        config.model.update(fields, position_embedding_type="rotary", attention_dilation=((1,) * 6 + (2, 2),))
        config.update_from_flattened_dict({"stages.attention_window": 512, "data.dataset": "pydoc", "remat": True})
        program = StageProgram(lf.CharLMTask(config), split_stages(config)[0], mesh)
        batch = program.batch(0)
    step = functools.partial(program._step, row_count=len(batch["input_ids"]))
    assert program.dtype == "bfloat16"
    text = lowered_for_a_tpu(step, program.abstract_state(), *program._split_batch(batch, 1))
    assert kernels_in(text) == {"fwd", "dq", "dkv"}


@needs("slow")
def test_doctors_calls_pass_in_the_interpreter(monkeypatch):
    monkeypatch.setattr(trial, "attend", functools.partial(trial.attend, interpret=True))
    monkeypatch.setattr(trial, "_REPEATS", 1)
    with jax.sharding.use_abstract_mesh(absent_tpu()):
        assert backends.named("splash").obstacle(backends.Request(trial.target_device(), "bfloat16", 64)) is None
        kinds = trial.every_feature("splash")
    assert {"causal", "dilation", "globals", "grouped", "lse", "scores_capped"} <= {
        y for x in kinds for y in x.features
    }
    assert trial.try_calls(kinds)["status"] == "passed"


@needs("slow")
def test_a_named_one_needs_a_tpu():
    with pytest.raises(ValueError, match="need a TPU, or interpret=True"):
        lf.banded_attention(*np.zeros((3, 1, 8, 1, 8), "f"), window=2, implementation="splash")
