"""Turns a graph's dense layers into int8: their weights by column, and their inputs by token."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic

_CONSTANTS = {"last_axis": np.array([-1]), "least_scale": np.array(0.17, np.float32)}  # GELU's lowest value


def to_int8(path: Path) -> None:
    """ONNX Runtime takes one scale for a whole input, and a few tokens' outliers would leave the others no precision.

    So each token is first divided by its own largest value. That also keeps the rest of a batch nearly out of it.
    """
    model = onnx.load(path)
    graph, nodes, dense, scaled = model.graph, [], [], set()
    matrices = {x.name for x in graph.initializer if len(x.dims) == 2}
    activated = {node.output[0] for node in graph.node if node.op_type in ("Gelu", "Relu")}
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in matrices:
            nodes.append(node)
            continue
        (x, weight), (out,) = node.input, node.output
        nodes += [] if x in scaled else _by_token(x, x in activated)
        nodes.append(helper.make_node("MatMul", [f"{x}/scaled", weight], [f"{out}/scaled"], node.name))
        nodes.append(helper.make_node("Mul", [f"{out}/scaled", f"{x}/scale"], [out]))
        scaled.add(x)
        dense.append(node.name)
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in _CONSTANTS.items())
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)  # where the weights of a very large one were
    quantize_dynamic(model, path, ["MatMul"], per_channel=True, weight_type=QuantType.QInt8, nodes_to_quantize=dense)


def _by_token(x: str, is_activated: bool) -> list[onnx.NodeProto]:
    """An activation's results are hardly ever far below 0, and are the widest array, so they are read only once."""
    sizes = x if is_activated else f"{x}/sizes"
    return [
        *[helper.make_node("Abs", [x], [sizes])] * (not is_activated),
        helper.make_node("ReduceMax", [sizes, "last_axis"], [f"{x}/largest"]),
        helper.make_node("Max", [f"{x}/largest", "least_scale"], [f"{x}/scale"]),
        helper.make_node("Div", [x, f"{x}/scale"], [f"{x}/scaled"]),
    ]
