"""A model that is just ONNX's NonMaxSuppression, for onnxruntime to run."""

from onnx import TensorProto, helper


def model_bytes():
    kinds = {"boxes": TensorProto.FLOAT, "scores": TensorProto.FLOAT, "limit": TensorProto.INT64}
    kinds |= {"iou": TensorProto.FLOAT, "score": TensorProto.FLOAT}
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", list(kinds), ["selected"])],
        "nms",
        [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()],
        [helper.make_tensor_value_info("selected", TensorProto.INT64, None)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8).SerializeToString()
