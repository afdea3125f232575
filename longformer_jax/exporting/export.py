"""Writes a model for other libraries to run."""

import os
from importlib.util import find_spec
from pathlib import Path

from longformer_jax.conversion.convert import check_model_output
from longformer_jax.errors import UsageError, one_of
from longformer_jax.files import check_output, read_json, replacing_folder
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.training.run.model import model_folder
from longformer_jax.weights.folder import CONFIG


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str = "onnx",
    quantize: str | None = None,
    *,
    overwrite: bool = False,
) -> str:
    """Writes `model` with its tokenizer. The folder `output` appears only once it is whole and has passed its check.

    Args:
        model: A model folder of any release, a work directory, an adapter or a hub id. A short model is converted.
        output: The new folder.
        format: "onnx" writes the graph `model.onnx`, with a free batch size and length, and needs the extra `onnx`.
            "transformers" writes a model folder, with a PyTorch file if stock transformers cannot express the model.
        quantize: "int8" quantizes the graph's matmuls.
        overwrite: Replace a model that is already at `output`.

    Returns:
        A report of what was written and checked, in a few lines.

    Raises:
        ValueError: If the model is no encoder, `output` is taken, or the graph's results are not the model's.
    """
    one_of("format", format, ("onnx", "transformers"))
    one_of("quantize", quantize, (None, "int8"))
    if quantize and format != "onnx":
        raise UsageError("Only an ONNX graph can be quantized. Leave that out, or take the format onnx.")
    for name in ("torch", "onnx", "onnxscript", "onnxruntime") * (format == "onnx"):
        if find_spec(name) is None:
            raise UsageError(f"Exporting to ONNX needs {name}. Install this package's extra: pip install '.[onnx]'.")
    check_model_output(output := Path(output).expanduser(), overwrite)
    check_output(output, [], [os.fspath(model)])
    with model_folder(os.fspath(model)) as folder:
        trained = TrainedModel(folder, name=os.fspath(model), dtype="float32", implementation="chunked")
        is_stock = trained.config.to_dict()["model_type"] != trained.config.MODEL_TYPE
        if not trained.config.TORCH_CONFIG and not (is_stock and format == "transformers"):
            raise UsageError(f"{model} is {trained.family.name}, and only an encoder can be exported so. Run it here.")
        for own in filter(None, (trained.source, trained.source.base)):
            if Path(own.name).resolve() == output.resolve() and (format == "onnx" or own is not trained.source):
                raise UsageError(f"{output} holds the model's own weights. Give another output folder.")
        with replacing_folder(output) as draft:
            if format == "onnx":
                from longformer_jax.exporting.graph import write_graph

                report = write_graph(trained, draft, quantize)
            else:
                trained.save(draft)
                has_code = "auto_map" in read_json(draft / CONFIG)
                report = [f"Open it in transformers{' with trust_remote_code=True' if has_code else ' as it is'}."]
            check_model_output(output, overwrite)
    return "\n".join([f"Wrote {output}.", *report])
