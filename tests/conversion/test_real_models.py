import numpy as np
import pytest
import transformers

import longformer_jax as lf
from tests.conversion.samples import in_torch, results
from tests.encoder.samples import call
from tests.needs import ROOT, needs

pytestmark = [needs("download"), needs("compare"), pytest.mark.usefixtures("full_precision")]

SPEECH = " ".join((ROOT / "longformer_jax" / "conversion" / "speech.txt").read_text().split())


def test_a_converted_tagger_works_at_length_and_only_with_its_global_tokens(tmp_path):
    def f1(name, **options):
        return float(lf.convert("dslim/bert-base-NER", tmp_path / name, **options).split("an F1 of ")[1].split()[0])

    assert f1("special") > 0.7
    theirs = transformers.pipeline(
        "ner", str(tmp_path / "special"), trust_remote_code=True, aggregation_strategy="first"
    )
    (ours,) = lf.predict(tmp_path / "special", [SPEECH])
    assert [(x["entity_group"], x["start"], x["end"]) for x in theirs(SPEECH)] == [
        (x["label"], x["start"], x["end"]) for x in ours["entities"]
    ]
    with pytest.raises(ValueError, match="stopped working on long text"):
        f1("none", global_tokens="none")


def test_a_squad_2_model_abstains_and_is_refused_with_copied_positions(tmp_path):
    name = "deepset/tinyroberta-squad2"
    questions = ["Who won the 1998 World Cup?", "Where is the Mariner spacecraft going?"]
    assert [x["answer"] for x in lf.predict(name, [{"question": x, "context": SPEECH} for x in questions])] == [
        "",
        "Venus",
    ]
    with pytest.raises(ValueError, match="stopped working on long text"):
        lf.convert(name, tmp_path / "long", positions="copy")


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_an_embedder_gives_its_sources_vectors_on_what_that_can_read(name):
    from sentence_transformers import SentenceTransformer

    source, texts = SentenceTransformer(f"sentence-transformers/{name}"), [SPEECH[:2250]]
    source.max_seq_length = 512
    assert 450 < len(source.tokenizer(texts[0])["input_ids"]) <= 512
    np.testing.assert_allclose(lf.embed(f"sentence-transformers/{name}", texts), source.encode(texts), atol=1e-5)


def test_modernbert_matches_transformers():
    name = "answerdotai/ModernBERT-base"
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)([SPEECH[:2000]], return_tensors="np"))
    theirs = in_torch(transformers.AutoModel.from_pretrained(name).double().requires_grad_(False), inputs)
    ours = results(call(lf.ModernBertModel.from_pretrained(name), **inputs))
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
