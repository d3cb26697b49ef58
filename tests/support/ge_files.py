"""Makes GE's dumps and compiled models, and finds its real samples."""

import struct
from pathlib import Path

import pytest
from google.protobuf import text_format

from buildcache.formats import ge_pb2

SAMPLES = Path(__file__).parents[3] / "shared" / "ge-samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="GE's sample files are absent")

DUMP = r"""
graph {
  name: "root"
  op { name: "out" type: "NetOutput" input: "call:0" }
  op { name: "call" type: "PartitionedCall" input: "a:b:0" input: "early:-1" subgraph_name: "sub"
       output_desc { dtype: DT_FLOAT } }
  op { name: "early" type: "NoOp" field_of_a_later_release: 1 }
  op { name: "a:b" type: "Data" input: ""
       output_desc {
         dtype: DT_FLOAT16 layout: "NC1HWC0" shape { dim: [-1, 1, -1] }
         attr { key: "origin_format" value { s: "NHWC" } }
         attr { key: "origin_shape" value { list { i: [-1, 3] } } }
         attr { key: "shape_range" value { list_list_int {
           list_list_i { list_i: [1, 8] } list_list_i { list_i: [1, 1] }
           list_list_i { list_i: [2, -1] } } } } } }
}
graph {
  name: "sub"
  op { name: "data" type: "Data" attr { key: "_parent_node_index" value { i: 0 } }
       output_desc { shape { dim: -2 } } }
  op { name: "k" type: "Const" attr { key: "value" value {
         t { desc { dtype: DT_INT8 shape { dim: 2 } } data: "\001\377" } } } }
  op { name: "target" type: "Print" input: "data:-1" }
  op { name: "卷积" type: "Conv2D" input: "data:0" input: "" input: "k:0"
       attr { key: "\000\001" value { i: 1 } }
       attr { key: "\000\002" value { list { i: [1, 2] } } }
       attr { key: "aipp" value { func { attr { key: "crop" value { b: true } } } } }
       attr { key: "none" value { list { val_type: VT_LIST_STRING } } }
       attr { key: "scale" value { f: 0.5 } } }
  op { name: "sub_out" type: "NetOutput" input: "卷积:0" input: "target:-1" }
}
attr { key: "attr_name_enum" value { list { s: ["engine", "pads"] } } }
attr { key: "attr_value_enum" value { list { s: ["cpu", "core"] } } }
attr { key: "attrs_use_string_value" value { list { b: [true, false] } } }
"""


def definition(text=DUMP):
    return text_format.Parse(text, ge_pb2.ModelDef(), allow_unknown_field=True).SerializeToString()


def om(*tables, wide=True, kind=0):
    body = b""
    for partitions in tables:
        body += struct.pack("<I4x" if wide else "<I", len(partitions))
        offset = 0
        for type_, payload in partitions:
            body += struct.pack("<I4xQQ" if wide else "<III", type_, offset, len(payload))
            offset += len(payload)
        body += b"".join(payload for _, payload in partitions)
    header = bytearray(256)
    struct.pack_into("<4sII", header, 0, b"IMOD", 256, 0x20000000 if wide else 0x10000000)
    struct.pack_into("<Q" if wide else "<I", header, 184 if wide else 76, len(body))
    struct.pack_into("<Bx32s", header, 82, kind, b"tiny")
    struct.pack_into("<I", header, 156, len(tables))
    return bytes(header) + body


def tasks(*types):
    return ge_pb2.ModelTaskDef(task=[{"type": each} for each in types]).SerializeToString()
