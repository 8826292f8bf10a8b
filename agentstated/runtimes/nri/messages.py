"""The protobuf messages of NRI and of ttrpc, with only the fields that are used here.

Text is declared as bytes: a pod chooses some of it, and invalid UTF-8 would make a whole message unreadable.
"""

from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from agentstated.errors import EngineError

# By message and field number: the field's name and type. A * marks a repeated one.
_SCHEMA = {
    "Request": {1: "service bytes", 2: "method bytes", 3: "payload bytes"},
    "Response": {1: "status Status", 2: "payload bytes"},
    "Status": {1: "code int", 2: "message bytes"},
    "Register": {1: "name bytes", 2: "index bytes"},
    "Configure": {2: "runtime bytes", 3: "version bytes"},
    "Configured": {2: "events int"},
    "Synchronize": {1: "pods *Pod", 2: "containers *Container", 3: "more int"},
    "Synchronized": {2: "more int"},
    "StateChange": {1: "event int", 2: "pod Pod", 3: "container Container"},
    "Lifecycle": {1: "pod Pod", 2: "container Container"},
    "Pod": {
        1: "id bytes",
        2: "name bytes",
        3: "uid bytes",
        4: "namespace bytes",
        5: "labels *Pair",
        6: "annotations *Pair",
        7: "runtime bytes",
    },
    "Container": {
        1: "id bytes",
        2: "pod bytes",
        3: "name bytes",
        4: "state int",
        6: "annotations *Pair",
        7: "args *bytes",
        8: "env *bytes",
        9: "mounts *Mount",
        12: "pid int",
    },
    "Mount": {1: "destination bytes", 2: "type bytes", 3: "source bytes", 4: "options *bytes"},
    "Pair": {1: "key bytes", 2: "value bytes"},
}
_SCALARS = {"bytes": Field.TYPE_BYTES, "int": Field.TYPE_INT32}


def _classes() -> dict[str, Any]:
    file, pool = FileDescriptorProto(name="nri.proto", syntax="proto3"), DescriptorPool()
    for message, fields in _SCHEMA.items():
        described = file.message_type.add(name=message)
        for number, text in fields.items():
            name, kind = text.split()
            label = Field.LABEL_REPEATED if kind.startswith("*") else Field.LABEL_OPTIONAL
            field = described.field.add(name=name, number=number, label=label)
            if (kind := kind.removeprefix("*")) in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind}"
    pool.Add(file)
    return {name: GetMessageClass(pool.FindMessageTypeByName(name)) for name in _SCHEMA}


_CLASSES = _classes()


def encode(kind: str, /, **fields: object) -> bytes:
    return bytes(_CLASSES[kind](**fields).SerializeToString())


def decode(kind: str, data: bytes) -> Any:
    try:
        return _CLASSES[kind].FromString(data)
    except DecodeError:
        raise EngineError(f"NRI sent a {kind} message that cannot be read") from None
