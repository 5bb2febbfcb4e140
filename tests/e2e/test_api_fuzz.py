"""Random requests of every field: each is served or refused by name, and none harms the server."""

import collections

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from random_requests import HEAD, VOCABULARY, Chooser
from raw import Code, Stream, assert_recovered, connect, pb, put, tensor

ROWS = {
    "sample": ["probs", "logits", "hidden"],
    "score": ["probs", "logits", "hidden"],
    "top": ["hidden"],
    "gemm": ["a"],
}
REQUIRED = {"score": ["tokens"], "top": ["n"], "sample": ["step"]}


def value_for(field, choose):
    if field.message_type is pb.Tensor.DESCRIPTOR:
        is_mask = (field.name == "allowed_tokens") != choose.rarely()
        made = tensor(choose.words(field.name) if is_mask else choose.floats(field.name))
        if choose.rarely():
            made.shape.append(choose.integer())
        return made
    if field.message_type is not None:
        chosen = [one for one in field.message_type.fields if one.name != "all" or choose.rarely()]
        return {one.name: values_for(one, choose, choose.rows) for one in chosen}
    if field.type == Field.TYPE_STRING:
        return "head"
    if field.type == Field.TYPE_FLOAT:
        return choose.real()
    if field.type == Field.TYPE_BOOL:
        return True
    return choose.integer() % 2**64 if field.type == Field.TYPE_UINT64 else choose.integer()


def values_for(field, choose, count):
    if not field.is_repeated:
        return value_for(field, choose)
    return [value_for(field, choose) for _ in range(count)]


def random_request(kind, choose):
    fields = pb.RunRequest.DESCRIPTOR.fields_by_name[kind].message_type.fields_by_name
    rows = choose.one_of(ROWS[kind])
    names = {rows, *REQUIRED.get(kind, []), *(choose.one_of(list(fields)) for _ in range(3))}
    if rows in ("hidden", "a"):
        names.add("weights")
    count = {"tokens": choose.rows, "row_seeds": choose.rows}
    return {
        name: values_for(fields[name], choose, count.get(name, choose.count()))
        for name in sorted(names)
    }


@pytest.mark.parametrize("kind", ROWS)
def test_random_requests_are_served_or_refused_by_name(start_server, kind):
    server = start_server()
    stub = connect(server)
    put(stub, HEAD, name="head", bias=tensor(HEAD[:, 0]), soft_cap=3)
    stream, outcomes = Stream(stub), collections.Counter()
    fields = pb.RunRequest.DESCRIPTOR.fields_by_name[kind].message_type.fields_by_name
    for seed in range(1500):
        reply = stream.ask(**{kind: random_request(kind, Chooser(seed))})
        while not reply.done:
            reply = stream.read()
        outcomes[reply.WhichOneof("result")] += 1
        if reply.HasField("error"):
            no_region = reply.error.message.startswith("into: there is no region")
            code = Code.FAILED_PRECONDITION if no_region else Code.INVALID_ARGUMENT
            assert reply.error.code == code.value[0], (seed, reply)
            assert reply.error.message.split()[0].rstrip(":") in [*fields, "input"], (seed, reply)
        assert all(-1 <= token < VOCABULARY for token in reply.sample.tokens)
    assert outcomes[kind] > 100 and outcomes["error"] > 100
    stream.close()
    assert_recovered(server, weights_bytes=1 << 16)
