"""Graphs in plain ONNX Runtime, on other shapes than the export saw."""

import numpy as np
import pytest
import transformers

import longformer_jax as lf
from longformer_jax.cli import main
from tests.conversion.samples import add_sentence_modules, in_torch, results, write_bert
from tests.encoder.samples import TEXT, call, edit_config, write_source
from tests.exporting.samples import CONVERTED, MODELS, encoded, write
from tests.needs import needs, slow_except

pytestmark = [needs("compare"), pytest.mark.usefixtures("full_precision")]

STOCK = {"stock ModernBERT": ("ModernBertForTokenClassification", {"local_attention": 6})}
TRIED = ("tagger", "DistilBERT's reranker", "MPNet", "dilated choices", "cap and sinks", "rotary pools", "max pools")


def run(folder, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, dict(inputs)), strict=True))


@pytest.mark.parametrize("name", slow_except([*TRIED, "ModernBERT's answerer", *STOCK], "tagger"))
def test_a_graph_gives_the_models_results_with_standard_operators(name, tmp_path):
    import onnx

    ours = write(tmp_path / "model", *(MODELS | STOCK)[name])
    assert "In float32 it is within" in lf.export(tmp_path / "model", tmp_path / "onnx")
    graph, kind = onnx.load(tmp_path / "onnx" / "model.onnx"), type(ours).__name__
    assert {node.domain for node in graph.graph.node} == {""}
    assert b"site-packages" not in graph.SerializeToString()
    names = transformers.AutoTokenizer.from_pretrained(tmp_path / "onnx", trust_remote_code=False).model_input_names
    for inputs in (encoded(kind, "left"), encoded(kind, lengths=(1, 1))):
        inputs = {name: inputs[name] for name in names}
        got = [x for key, x in run(tmp_path / "onnx", inputs).items() if key != "sentence_embedding"]
        np.testing.assert_allclose(got, results(call(ours, **inputs)), atol=1e-4)


@needs("slow")
def test_an_embedders_graph_pools_as_embed_does_and_int8_reports_its_agreement(tmp_path, capsys):
    poolings = {"pooling_mode": ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]}
    given = [TEXT[:900], "for", TEXT[900:1000]]
    for number, (pooling, *later) in enumerate([(poolings,), ({}, "Dense", "Normalize")]):
        source = add_sentence_modules(write_bert(tmp_path / f"short{number}", "Model"), pooling, *later)
        flags = ["--quantize", "int8"] * number
        output = tmp_path / str(number)
        assert main(["export", "--model", str(source), "--output", str(output), *flags]) == 0
        inputs = transformers.AutoTokenizer.from_pretrained(output, trust_remote_code=False)(
            given, padding=True, return_tensors="np"
        )
        error = np.abs(run(output, inputs)["sentence_embedding"] - lf.embed(source, given)).max()
        assert 1e-4 < error < 0.1 if number else error < 1e-4
    assert "In int8, its vectors have a cosine of at least 0.9" in capsys.readouterr().out


@needs("slow")
def test_a_published_longformer_gives_transformers_own_answers_to_a_long_question(tmp_path):
    lf.convert(write_source(tmp_path / "roberta"), tmp_path / "long", max_length=400, window=8)
    theirs = transformers.LongformerForQuestionAnswering.from_pretrained(tmp_path / "long").requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "long")
    for part in (theirs, tokenizer):
        part.save_pretrained(tmp_path / "published")
    edit_config(tmp_path / "published", format_version=None)
    lf.export(tmp_path / "published", tmp_path / "onnx")
    inputs = tokenizer([TEXT[:250]], [TEXT[300:700]], return_tensors="np")
    assert inputs.sequence_ids().count(0) > 70
    np.testing.assert_allclose([*run(tmp_path / "onnx", inputs).values()], in_torch(theirs, inputs), atol=1e-4)


@needs("slow")
def test_no_array_is_quadratic_in_the_length(tmp_path):
    import json

    import onnxruntime

    write(tmp_path / "model", "LongformerForSequenceClassification", CONVERTED | {"max_position_embeddings": 2**13 + 1})
    lf.export(tmp_path / "model", tmp_path / "onnx")

    def largest(length):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx", options)
        session.run(None, encoded("", lengths=(length,)))
        events = json.loads((tmp_path / session.end_profiling()).read_text())
        return max(int(event["args"].get("output_size", 0)) for event in events)

    assert 3.5 < largest(8000) / largest(2000) < 4.5


@needs("slow")
def test_a_graph_that_is_wrong_on_long_input_never_appears(tmp_path, monkeypatch):
    from longformer_jax.exporting import modeling_longformer_jax as modeling

    write(tmp_path / "model", *MODELS["tagger"])
    monkeypatch.setattr(modeling, "_STRETCHES_IN_A_RUN", 4)
    with pytest.raises(ValueError, match="On long input the graph's logits differs"):
        lf.export(tmp_path / "model", tmp_path / "onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
