import json

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.models.pretrained import named_arrays
from tests.models.samples import small_model
from tests.needs import needs


@pytest.fixture
def folder(tmp_path):
    small_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_saved_model_reopens_whole(folder):
    reopened = lf.CharLM.from_pretrained(folder, implementation="reference")
    assert reopened.config == small_model().config
    np.testing.assert_equal(
        *({k: np.asarray(x) for k, x in named_arrays(m).items()} for m in (reopened, small_model()))
    )
    reopened.save_pretrained(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    assert "implementation" not in (folder / "config.json").read_text()


def test_windows_can_change_on_opening(folder):
    assert lf.CharLM.from_pretrained(folder, attention_window=99).layers[1].attention.band.left == 99
    with pytest.raises(ValueError, match="Did you mean attention_window"):
        lf.CharLM.from_pretrained(folder, attention_windows=99)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "not a model folder"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda folder: edit_config(folder, format_version=99), "format version 99.*Upgrade"),
        (lambda folder: edit_config(folder, model_type="roberta"), "'roberta', not a character LM"),
        (
            lambda folder: edit_config(folder, intermediate_size=9),
            r"intermediate.bias is \(64,\) in .* makes it \(9,\)",
        ),
        (
            lambda folder: edit_config(folder, position_embedding_type="rotary"),
            "position.kernel that the config has no place",
        ),
    ],
)
def test_a_damaged_folder_gets_a_clear_error(folder, damage, message):
    damage(folder)
    with pytest.raises(ValueError, match=message):
        lf.CharLM.from_pretrained(folder)


def test_saving_does_not_replace_another_kind_of_config(tmp_path):
    (tmp_path / "config.json").write_text('{"seed": 0}')
    with pytest.raises(ValueError, match="not a model's"):
        small_model().save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"seed": 0}'


@needs("compare")
@pytest.mark.parametrize(
    ("name", "message"), [("AutoModel", "longformer_jax_char_lm"), ("LongformerModel", "attention_window|NoneType")]
)
def test_transformers_refuses_the_folder_instead_of_misreading_it(folder, name, message):
    import transformers

    with pytest.raises(Exception, match=message):
        getattr(transformers, name).from_pretrained(folder)
