"""Stands in for one of a cluster's machines, with a certificate and nothing behind it."""

import queue
from contextlib import contextmanager

import grpc

from skerry.internal.v1 import (
    controller_pb2,
    controller_pb2_grpc,
    enrolment_pb2,
    enrolment_pb2_grpc,
)
from skerry_common import certificates, tls
from skerry_services.credential.authority import FILE, Authority


def authority_of(stack):
    return Authority.read(stack.layout.state("credential") / FILE)


def dial(address, identity, peer):
    credentials = identity.channel_credentials()
    return grpc.secure_channel(address, credentials, [("grpc.ssl_target_name_override", peer)])


def enrol(stack, node, token=None, keys=None):
    """Takes that name as a machine would, and returns the id of its enrolment."""
    token = tls.Identity.parse(token or stack.client.cluster.create_join_token().token, "a token")
    public = map(certificates.public_pem, keys or (certificates.new_key() for _ in range(2)))
    request = enrolment_pb2.EnrolRequest(
        node=node, node_public_key=next(public), gateway_public_key=next(public)
    )
    with dial(stack.env["SKERRY_CREDENTIAL_LISTEN"], token, tls.CREDENTIAL) as channel:
        answer = enrolment_pb2_grpc.EnrolmentServiceStub(channel).Enrol(request)
    return tls.holder_of(answer.node_certificate.encode()).record_id


def issue(stack, name):
    """A certificate with that name. A node's, or its gateway's, has the node's enrolment."""
    node = name.partition(".")[0]
    record_id = stack.sql(f"SELECT id FROM enrolments WHERE node = '{node}'")
    return authority_of(stack).mint(name, record_id)


@contextmanager
def joined(stack, identity, name, **fields):
    """Yields what sends a message, and the messages that follow the welcome."""
    outbox = queue.Queue()

    def send(**message):
        outbox.put(controller_pb2.JoinRequest(**message))

    send(hello={"node": {"name": name}, "dataplane_address": "127.0.0.1:1", **fields})
    with dial(stack.env["SKERRY_CONTROLLER_LISTEN"], identity, tls.CONTROLLER) as channel:
        join = controller_pb2_grpc.NodeStreamServiceStub(channel).Join
        stream = join(iter(outbox.get, None), timeout=90)
        try:
            assert next(stream).HasField("welcome")
            yield send, stream
        finally:
            outbox.put(None)
