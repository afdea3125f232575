"""What a user of a short model would run instead: a program that reads the same file and writes a line for each row.

It imports nothing of ours, and only the library that it times.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_LONGEST = 4096  # as our commands cut a document
_OVERLAP = 128
_BATCH = 8  # for ONNX Runtime, after sorting by length


def _pieces(tokenizer: Any, text: str, room: int) -> list[str]:
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    offsets = offsets[:_LONGEST]
    return [text[offsets[at][0] : offsets[at : at + room][-1][1]] for at in range(0, len(offsets), room)]


def _by_row(values: Any, pieces: list[list[Any]]) -> list[np.ndarray]:
    return np.split(np.asarray(values), np.cumsum([len(own) for own in pieces])[:-1])


def in_torch(job: str, name: str, rows: list[dict[str, str]]) -> list[Any]:
    texts = [row["text"] for row in rows]
    if job == "tagging":
        from transformers import pipeline

        found = pipeline("token-classification", name, stride=_OVERLAP, aggregation_strategy="first")(texts)
        return [[(x["entity_group"], int(x["start"]), int(x["end"])) for x in own] for own in found]
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if job == "reranking":
        model = CrossEncoder(name)
        rooms = (model.max_seq_length - len(model.tokenizer(text)["input_ids"]) - 1 for text in texts)
        pairs = [
            [(row["text"], piece) for piece in _pieces(model.tokenizer, row["text_pair"], room)]
            for row, room in zip(rows, rooms, strict=True)
        ]
        return [float(own.max()) for own in _by_row(model.predict([x for own in pairs for x in own]), pairs)]
    model = SentenceTransformer(name)
    if job == "sentences":
        return model.encode(texts).tolist()
    pieces = [_pieces(model.tokenizer, text, model.max_seq_length - 2) for text in texts]
    return [own.mean(axis=0).tolist() for own in _by_row(model.encode([x for own in pieces for x in own]), pieces)]


def in_onnx_runtime(job: str, folder: str, rows: list[dict[str, str]]) -> list[Any]:
    """The tagger's pieces are not joined again, which favours it a little."""
    import onnxruntime
    import tokenizers

    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    length, pieces = 512 if job in ("tagging", "reranking") else 256, []
    for row in rows:
        *asked, text = (
            tokenizer.encode(row[x], add_special_tokens=False).ids for x in ("text", "text_pair") if x in row
        )
        lead = [tokenizer.token_to_id("[CLS]"), *(x for own in asked for x in (*own, tokenizer.token_to_id("[SEP]")))]
        room, overlap = length - len(lead) - 1, _OVERLAP * (job == "tagging")
        starts = range(0, max(1, min(len(text), _LONGEST) - overlap), room - overlap)[
            : 1 if job == "sentences" else None
        ]
        pieces.append(
            [(len(lead) * bool(asked), [*lead, *text[x : x + room], tokenizer.token_to_id("[SEP]")]) for x in starts]
        )
    flat: list[Any] = [piece for own in pieces for piece in own]
    order, results = np.argsort([len(ids) for _, ids in flat]), dict[int, Any]()
    for batch in np.split(order, range(_BATCH, len(order), _BATCH)):
        ids, mask, types = np.zeros((3, len(batch), len(flat[batch[-1]][1])), np.int64)
        for at, (second, own) in enumerate(flat[number] for number in batch):
            ids[at, : len(own)], mask[at, : len(own)], types[at, second:] = own, 1, second > 0
        (out,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
        if job in ("documents", "sentences"):
            out = (out * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
        results |= zip(batch.tolist(), out.argmax(axis=2).tolist() if job == "tagging" else out, strict=True)
    numbers = _by_row(range(len(flat)), pieces)
    join: Any = {"tagging": list, "reranking": lambda x: float(np.max(x))}.get(job, lambda x: np.mean(x, 0).tolist())
    return [join([results[number] for number in own]) for own in numbers]


def export(job: str, name: str, folder: str) -> None:
    import torch
    import transformers

    head = {"tagging": "ForTokenClassification", "reranking": "ForSequenceClassification"}.get(job, "")
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, attn_implementation="eager").eval()

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
            return self.model(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]

    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    sample, axes = tuple(torch.ones(2, 9, dtype=torch.long) for _ in range(3)), {0: "batch", 1: "length"}
    torch.onnx.export(FirstOutput().eval(), sample, f"{folder}/model.onnx", dynamic_shapes=(axes,) * 3, verbose=False)


def matmul_rate(multiply: Callable[[], Any]) -> float:
    """In GFLOP/s, of 2,048 x 768 by 768 x 3,072: the median of 15."""
    times = []
    for _ in range(15):
        start = time.perf_counter()
        multiply()
        times.append(time.perf_counter() - start)
    return 2 * 2048 * 768 * 3072 / float(np.median(times)) / 1e9


def matmul_rates() -> Iterator[tuple[str, float]]:
    import onnxruntime
    import torch
    from onnx import TensorProto, helper, numpy_helper

    x, weights = np.ones((2048, 768), np.float32), np.ones((768, 3072), np.float32)
    yield "torch", matmul_rate(lambda: torch.from_numpy(x) @ torch.from_numpy(weights))
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    product = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph = helper.make_graph(product, "matmul", *ends, initializer=[numpy_helper.from_array(weights, "w")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    yield "ONNX Runtime", matmul_rate(lambda: session.run(None, {"x": x}))


def main(job: str, library: str = "", model: str = "", data: str = "", output: str = "") -> None:
    if job == "matmul":
        print(json.dumps(dict(matmul_rates())))
    elif library == "export":
        export(job, model, data)
    else:
        rows = list(map(json.loads, Path(data).read_text(encoding="utf-8").splitlines()))
        results = (in_torch if library == "torch" else in_onnx_runtime)(job, model, rows)
        Path(output).write_text("".join(json.dumps(own) + "\n" for own in results), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
