"""An ONNX graph of an encoder, traced from the package's own PyTorch file and never from a folder's."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from longformer_jax.conversion.convert import declared_modules
from longformer_jax.errors import UsageError
from longformer_jax.exporting import modeling_longformer_jax as modeling
from longformer_jax.exporting.checks import Samples
from longformer_jax.exporting.quantization import to_int8
from longformer_jax.files import write_json
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.models.pretrained import missing_head, weights_for
from longformer_jax.weights.folder import CONFIG
from longformer_jax.weights.sentence_modules import CrossEncoder, Dense, SentenceModules
from longformer_jax.weights.tokenizer import save_tokenizer

GRAPH = "model.onnx"

_OPSET = 20
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Graph(nn.Module):
    """From the tokenizer's outputs to named arrays."""

    def __init__(self, model: nn.Module, modules: SentenceModules | CrossEncoder | None) -> None:
        super().__init__()
        self.model, self.declared = model, modules
        self.steps = nn.ModuleList(map(_in_torch, modules.steps if isinstance(modules, SentenceModules) else ()))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        results = dict(self.model(input_ids, attention_mask, token_type_ids))
        if isinstance(self.declared, CrossEncoder):
            results["scores"] = getattr(nn, self.declared.activation)()(results["logits"]).clone()
        elif self.declared is not None:
            real = (attention_mask != 0).float()
            vectors = torch.cat([_pooled(x, results["last_hidden_state"], real) for x in self.declared.poolings], dim=1)
            for step in self.steps:
                vectors = step(vectors)
            results["sentence_embedding"] = vectors[:, : self.declared.most_features]
        return results


def write_graph(trained: TrainedModel, folder: Path, quantize: str | None) -> list[str]:
    """With the tokenizer and the labels. It gives the lines of a report, or raises if the graph is wrong."""
    trained.require_its_head()
    modules = declared_modules(trained.source, trained.head)
    head = "encoder" if isinstance(modules, SentenceModules) else trained.head
    modules = modules or (SentenceModules() if head == "encoder" else None)
    if isinstance(modules, SentenceModules) and not modules.pools_prompt and any(modules.prompts.values()):
        raise UsageError(
            "The model's pooling leaves out a prompt, which a graph cannot see. Export it for transformers."
        )
    names = [x for x in _INPUTS if x != "token_type_ids" or x in trained.tokenizer.model_input_names]
    samples = Samples(trained, head, names, modules)
    graph = Graph(_torch_model(trained, head), modules).eval()

    example = {name: torch.tensor(array) for name, array in samples.inputs["padded"].items()}
    axes = dict(enumerate(("batch", "choices", "length") if head == "multiple_choice" else ("batch", "length")))
    with _quietly(), torch.no_grad():
        outputs = list(graph(**example))
        options = {"dynamic_shapes": dict.fromkeys(names, axes), "opset_version": _OPSET, "verbose": False}
        program = torch.onnx.export(graph, kwargs=example, input_names=names, output_names=outputs, **options)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
        if node.op_type == "LayerNormalization" and (residual := node.inputs[0].producer()).op_type == "Add":
            residual.op_type = "Sum"  # or ONNX Runtime fuses the two, into a kernel that is slower on a CPU
    program.save(folder / GRAPH)
    del program, graph
    report = [f"{GRAPH} takes {', '.join(names)}, and gives {', '.join(outputs)}.", samples.check(folder / GRAPH)]
    if quantize:
        with _quietly():
            to_int8(folder / GRAPH)
        report.append(samples.agreement(folder / GRAPH))

    save_tokenizer(trained.tokenizer, folder, trained.declared_length(modules))
    write_json(folder / CONFIG, {"architectures": [trained.family.classes[head].__name__], **trained.config.to_dict()})
    return report + _left_to_the_caller(modules)


def _torch_model(trained: TrainedModel, head: str) -> nn.Module:
    kind, config = trained.family.classes[head], trained.config
    options = {"add_pooling_layer": False} if head == "encoder" else {}
    ours = kind.abstract(config, **options)
    missing_head(ours, weights := weights_for(ours, trained.checkpoint().arrays, trained.name), trained.name, True)
    arrays = kind.NAMES.as_saved(kind.NAMES.from_ours(weights))
    fields = {name: value for name, value in config.to_dict().items() if name != "model_type"}
    model = getattr(modeling, kind.__name__)(getattr(modeling, config.TORCH_CONFIG)(**fields), **options)
    model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()}, strict=head != "masked_lm")
    return model


def _pooled(name: str, hidden: Tensor, real: Tensor) -> Tensor:
    places, total = real.cumsum(1) * real, real.sum(1, keepdim=True)
    if name == "max":
        return (hidden + (1 - real[..., None]) * torch.finfo(hidden.dtype).min).amax(1)
    weights = {"first": places == 1, "last": places == total, "weighted_mean": places}.get(name, real).float()
    divisor = weights.sum(1, keepdim=True).clamp(min=1) ** (0.5 if name == "mean_sqrt_length" else 1)
    return (weights[:, None] @ hidden)[:, 0] / divisor


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


def _in_torch(step: object) -> nn.Module:
    if not isinstance(step, Dense):
        return _Normalize()
    linear = nn.Linear(*step.weight.shape[::-1])
    linear.load_state_dict({"weight": torch.tensor(step.weight), "bias": torch.tensor(step.bias)})
    return nn.Sequential(linear, getattr(nn, step.activation)())


def _left_to_the_caller(modules: SentenceModules | CrossEncoder | None) -> list[str]:
    if modules is None:
        return []
    prompts = modules.prompts if isinstance(modules, SentenceModules) else {"first text": modules.prompt}
    notes = [f"Put the prompt {text!r} before each {name}." for name, text in prompts.items() if text]
    return notes + ["Lower-case a text before you tokenize it."] * modules.lowers_case


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantizer warn of their own workings. The check is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
