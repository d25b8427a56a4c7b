import pytest
from google.protobuf.message_factory import GetMessageClass

from skerry._services import METHODS
from skerry.v1 import process_pb2
from skerry_services.api import summaries
from skerry_services.api.auditing import AUDITED

# Where a caller puts what must not be logged.
PRIVATE = {
    "value",
    "password",
    "env",
    "args",
    "stdin",
    "data",
    "secret",
    "token",
    "dockerfile",
    "key",
}


def fill(message):
    """Every text, at any depth, says whether it is private."""
    for field in message.DESCRIPTOR.fields:
        value, kind = getattr(message, field.name), field.message_type
        text = "private" if field.name in PRIVATE else "plain"
        if kind and kind.GetOptions().map_entry:
            value["name"] = b"private" if kind.fields[1].type == field.TYPE_BYTES else "private"
        elif kind:
            fill(value.add() if field.is_repeated else value)
        elif field.type == field.TYPE_BYTES:
            setattr(message, field.name, b"private")
        elif field.type == field.TYPE_STRING and field.is_repeated:
            value.append(text)
        elif field.type == field.TYPE_STRING:
            setattr(message, field.name, text)
    return message


@pytest.mark.parametrize("name", sorted(AUDITED))
def test_no_value_of_a_secret_a_variable_or_a_header_is_kept(name):
    request, response = (
        fill(GetMessageClass(kind)())
        for kind in (METHODS[name].input_type, METHODS[name].output_type)
    )
    assert "private" not in summaries.of_request(request, "") + summaries.of_response(response)


def test_a_long_command_is_cut_and_leaves_room_for_the_rest():
    request = process_pb2.RunProcessRequest(argv=["é\n" * 50_000] * 4, user="ada", env={"A": "1"})
    line = summaries.of_request(request, "")
    assert line.endswith('... env=["A"] user="ada"')
    assert (len(line) < 800, line.isascii(), line.isprintable()) == (True, True, True)


def test_many_long_values_do_not_push_out_the_user():
    env = {f"VARIABLE_{number}": "" for number in range(100)}
    request = process_pb2.RunProcessRequest(argv=["a"] * 1000, env=env, user="root")
    assert summaries.of_request(request, "").startswith('user="root" argv=["a",')
