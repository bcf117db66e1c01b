"""Authentication and message validation between the master and its nodes."""

import time

import zmq

from capture.network.connection import connect_to_master
from capture.network.keys import NodeCredentials, derive_public_key, get_credentials_path
from capture.network.messages import (
    MAX_MESSAGE_BYTES,
    PROTOCOL,
    Heartbeat,
    Ping,
    serialize_message,
)
from tests.capture.helpers import (
    SECOND_NS,
    assert_take_has_no_gap,
    start_test_take,
    wait_for_frames_after,
)


def connect_raw_socket(context, credentials, *, encrypted=True):
    socket = context.socket(zmq.DEALER)
    socket.linger = 0
    if encrypted:
        socket.curve_secretkey = credentials.secret_key.encode()
        socket.curve_publickey = derive_public_key(credentials.secret_key).encode()
        socket.curve_serverkey = credentials.master_public_key.encode()
    socket.connect(f"tcp://{credentials.master}")
    return socket


def test_unknown_peers_and_malformed_messages_are_rejected_without_affecting_take(rig, session):
    log = start_test_take(rig, session, "unknown peers")
    credentials = NodeCredentials.load(get_credentials_path(rig.root, "kinect1"))
    unknown_credentials = credentials.copy_with(secret_key=zmq.curve_keypair()[1].decode())
    ping = serialize_message(Ping(sent_ns=1))
    malformed_messages = [
        [b""],
        [b"polarrig/0", *ping[1:]],
        [*ping, b"one frame too many"],
        [PROTOCOL, b"\xff\x00{", b""],
        [PROTOCOL, b"[" * 100_000, b""],
        [PROTOCOL, b'{"type": "ping", "sent_ns": 1e400}', b""],
        [PROTOCOL, b'{"type": "heartbeat", "fault": "\\u001b[2J"}', b""],
        [PROTOCOL, b'{"type": "request", "action": "read", "recording": "../keys"}', b""],
    ]
    with (
        zmq.Context() as context,
        connect_raw_socket(context, unknown_credentials) as unknown_socket,
        connect_raw_socket(context, credentials, encrypted=False) as plaintext_socket,
        connect_raw_socket(context, credentials) as oversized_socket,
        connect_raw_socket(context, credentials) as malformed_socket,
    ):
        for socket in (unknown_socket, plaintext_socket):
            socket.send_multipart(ping)
            socket.send_multipart(serialize_message(Heartbeat(fault="unauthenticated")))
        oversized_blob = bytes(MAX_MESSAGE_BYTES + 1)
        oversized_socket.send_multipart(serialize_message(Ping(sent_ns=1), oversized_blob))
        for frames in [*malformed_messages, ping]:
            malformed_socket.send_multipart(frames)
        assert malformed_socket.poll(60_000), "the valid message after them got no reply"
        wait_for_frames_after(rig, log, session.master.read_time_ns() + SECOND_NS // 2)
        rejected_sockets = (unknown_socket, plaintext_socket, oversized_socket)
        assert not any(socket.poll(0) for socket in rejected_sockets)
    assert session.master.get_malformed_count("kinect1") == len(malformed_messages)
    assert_take_has_no_gap(session, session.stop_take())


def test_node_rejects_master_with_different_key(rig, session):
    credentials = NodeCredentials.load(get_credentials_path(rig.root, "kinect1"))
    wrong_credentials = credentials.copy_with(master_public_key=zmq.curve_keypair()[0].decode())
    replies, unexpected_replies = [], []
    with (
        connect_to_master(credentials) as connection,
        connect_to_master(wrong_credentials) as wrong_connection,
        connection.receive_in_background(replies.append),
        wrong_connection.receive_in_background(unexpected_replies.append),
    ):
        while len(replies) < 10:
            connection.send_message(Ping(sent_ns=1))
            wrong_connection.send_message(Ping(sent_ns=1))
            time.sleep(0.02)
    assert not unexpected_replies
