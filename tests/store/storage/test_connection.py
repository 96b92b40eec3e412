"""Which faults a connection tries again."""

import ssl

import pytest
from botocore import exceptions

import prefeat as pf
from prefeat.store.storage.remote import connection

FAULTS = [
    ssl.SSLError("EOF occurred in violation of protocol"),
    exceptions.SSLError(endpoint_url="https://127.0.0.1", error="handshake failed"),
    exceptions.CredentialRetrievalError(provider="container-role", error_msg="timed out"),
    exceptions.NoCredentialsError(),
    PermissionError("An error occurred (ExpiredToken): The provided token has expired"),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: type(fault).__name__)
def test_tls_and_credentials_are_tried_again_only_once_they_have_worked(monkeypatch, fault):
    monkeypatch.setattr(connection, "FIRST_WAIT_S", 0)
    link, systems = connection.Connection("memory://bucket", {}), []

    def fail_once(system, path):
        systems.append(system)
        if len(systems) == 1:
            raise fault
        return path

    with pytest.raises(pf.StorageError, match=type(fault).__name__):
        link.call("read", "a", fail_once)
    assert link.call("read", "a", fail_once) == "/bucket/a"
    systems.clear()
    assert link.call("read", "a", fail_once) == "/bucket/a"
    assert systems[0] is not systems[1]
