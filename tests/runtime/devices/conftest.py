import subprocess
from weakref import WeakValueDictionary

import pytest

from tests.conftest import require
from tests.runtime.devices.boards import Board
from tests.runtime.devices.servers import LOOPBACK, AdbServer, SshServer
from tropc.runtime.devices import opening


@pytest.fixture
def board(tmp_path, monkeypatch):
    """It is also the device `local`, with no connection left over from another test."""
    board, runners = Board(tmp_path / "board"), WeakValueDictionary()
    monkeypatch.setattr(opening, "_runners", runners)
    for name, value in board.environment.items():
        monkeypatch.setenv(name, value)
    yield board
    for runner in list(runners.values()):
        runner.connection.close()


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("host", "user", "stranger"):
        subprocess.run(
            [require("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True
        )
    return folder


@pytest.fixture
def sshd(keys, board):
    with SshServer(keys, board) as server:
        yield server
        server.flowing.set()


@pytest.fixture
def adb(board, monkeypatch):
    require("adb")
    with AdbServer(board) as server:
        # Given an address and not "localhost", the client never starts a server of its own.
        monkeypatch.setenv("ADB_SERVER_SOCKET", f"tcp:{LOOPBACK}:{server.port}")
        monkeypatch.setenv("HOME", str(board.folder))
        monkeypatch.delenv("ANDROID_SERIAL", raising=False)
        yield server


@pytest.fixture(params=["ssh", "adb"])
def remote(request):
    """A server, and the address of its device."""
    server = request.getfixturevalue({"ssh": "sshd", "adb": "adb"}[request.param])
    return server, getattr(server, "address", "adb://")
