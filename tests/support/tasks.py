"""Looks at the tasks of a built model, and makes variants of a source."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from buildcache.formats.root import static_shape


def tasks_of(model):
    """The tasks of the first sub-model, with this session's addresses."""
    return model._programs[0].tasks


def labels_of(model):
    return [task.label for task in tasks_of(model)]


def size_of(argument):
    return math.prod(static_shape(argument.type)) * np.dtype(argument.type.dtype).itemsize


def copied(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def retrained(model):
    """The same model with other values in each float initializer."""
    model = copied(model)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            other = numpy_helper.to_array(tensor) * np.float32(-0.75)
            tensor.CopyFrom(numpy_helper.from_array(other, tensor.name))
    return model
