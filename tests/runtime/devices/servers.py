"""What the real ssh and adb clients talk to, on loopback."""

import getpass
import os
import shlex
import signal
import socket
import socketserver
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from tests.conftest import require

LOOPBACK = "127.0.0.1"


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__((LOOPBACK, 0), None)
        self.port, self.sessions = self.server_address[1], []
        _in_background(self.serve_forever, 0.01)

    def drop(self):
        for link in self.sessions:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.shutdown()
        self.drop()
        self.server_close()


class SshServer(_Server):
    """OpenSSH's sshd, started for each connection as inetd would, so that a test can cut or stall it."""

    def __init__(self, keys, board):
        self._folder, self.sent, self.flowing = board.folder, 0, threading.Event()
        self.flowing.set()
        super().__init__()
        self.address = f"ssh://{getpass.getuser()}@{LOOPBACK}:{self.port}"
        self._sshd = require("/usr/sbin/sshd")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # Debian makes it when the service starts
        settings = " ".join(shlex.quote(f"{name}={value}") for name, value in board.environment.items())
        board.program(
            "greet", r"printf 'Welcome\n\377\0 tropc-0 Linux vax\nno newline'; echo 'mesg: failed' >&2"
        )
        board.program("log-in", f"{board.bin}/greet; exec env {settings} $SSH_ORIGINAL_COMMAND")
        self._write("banner", "Authorised use only")
        self._write(
            "sshd_config",
            *(f"HostKey {keys}/host", f"AuthorizedKeysFile {keys}/user.pub", "StrictModes no", "UsePAM no"),
            *("PasswordAuthentication no", "KbdInteractiveAuthentication no", "PermitUserRC no"),
            *(f"Banner {self._folder}/banner", f"SetEnv HOME={self._folder}", "LogLevel QUIET"),
            f"ForceCommand {board.bin}/log-in",
        )
        self.trust(keys / "host.pub")
        self.log_in_with(keys / "user")
        board.program("ssh", f'exec {require("ssh")} -F {self._folder}/ssh_config "$@"')

    def _write(self, name, *lines):
        (self._folder / name).write_text("".join(f"{line}\n" for line in lines))

    def trust(self, key):
        self._write("known_hosts", *[f"[{LOOPBACK}]:{self.port} {key.read_text()}"] if key else [])

    def log_in_with(self, key):
        self._write(
            "ssh_config",
            *(f"IdentityFile {key}", "IdentitiesOnly yes", "IdentityAgent none"),
            *(f"UserKnownHostsFile {self._folder}/known_hosts", "GlobalKnownHostsFile /dev/null"),
            # A cheap key exchange, and what users set for their logins.
            *("KexAlgorithms curve25519-sha256", "RequestTTY force", "RemoteCommand tmux attach"),
        )

    def _relay(self, source, sink, counted):
        with suppress(OSError):
            while content := source.recv(1 << 16):
                self.flowing.wait()
                self.sent += counted * len(content)
                sink.sendall(content)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def finish_request(self, link, _):
        self.sessions.append(link)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        near, far = socket.socketpair()
        command = [self._sshd, "-i", "-f", self._folder / "sshd_config"]
        with far:
            sshd = subprocess.Popen(command, stdin=far, stdout=far)
        with near, sshd:
            replies = _in_background(self._relay, near, link, False)
            self._relay(link, near, True)
            replies.join()


class AdbServer(_Server):
    """Stands for adb's server and devices, by its SERVICES.TXT, transport.cpp and shell_service.cpp."""

    STDIN, STDOUT, STDERR, EXIT, CLOSE_STDIN = range(5)
    HEAD = struct.Struct("<BI")

    def __init__(self, board):
        self._board, self.features, self.served = board, "shell_v2,cmd", []
        self.devices = {"emulator-5554": "device"}
        super().__init__()

    def _choose(self, serial):
        chosen = [each for each in self.devices if serial in (None, each)]
        if not chosen:
            raise LookupError(f"device '{serial}' not found" if serial else "no devices/emulators found")
        if len(chosen) > 1:
            raise LookupError("more than one device/emulator")
        if (state := self.devices[chosen[0]]) != "device":
            raise LookupError(f"device {state}")
        return chosen[0]

    def finish_request(self, link, _):
        def text(content):
            return f"{len(content):04x}{content}".encode()

        with link.makefile("rb") as reader:
            while length := reader.read(4):
                request = reader.read(int(length, 16)).decode()
                try:
                    if request == "host:version":
                        return link.sendall(b"OKAY" + text("0029"))
                    if request.endswith(":features"):
                        named = request.startswith("host-serial:")
                        self._choose(request[len("host-serial:") : -len(":features")] if named else None)
                        return link.sendall(b"OKAY" + text(self.features))
                    if request.startswith("shell,v2,"):
                        options, command = request.split(":", 1)
                        assert options.endswith(",raw"), "a terminal would alter the bytes"
                        link.sendall(b"OKAY")
                        return self._shell(link, reader, command)
                    assert request.startswith("host:tport:"), request
                    self.served.append(self._choose(request.partition("host:tport:serial:")[2] or None))
                    link.sendall(b"OKAY" + bytes(8))
                except LookupError as error:
                    return link.sendall(b"FAIL" + text(str(error)))
        return None

    def _shell(self, link, reader, command):
        """As in adbd: one socket for input and output, another for errors, and SIGHUP if the link dies."""
        self.sessions.append(link)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (stream, its_stream), (errors, its_errors) = socket.socketpair(), socket.socketpair()
        with its_stream, its_errors:
            shell = subprocess.Popen(
                ["sh", "-c", command],
                0,
                None,
                its_stream,
                its_stream,
                its_errors,
                env=self._board.environment,
            )
        sending = threading.Lock()

        def send(kind, content):
            with sending, suppress(OSError):
                link.sendall(self.HEAD.pack(kind, len(content)) + content)

        def forward(source, kind):
            with suppress(OSError):
                while content := source.recv(4096):
                    send(kind, content)

        def feed():
            with suppress(OSError, ValueError):
                while head := reader.read(self.HEAD.size):
                    kind, length = self.HEAD.unpack(head)
                    content = reader.read(length)
                    if kind == self.STDIN:
                        stream.sendall(content)
                    elif kind == self.CLOSE_STDIN:
                        stream.shutdown(socket.SHUT_WR)
            shell.send_signal(signal.SIGHUP)
            for each in stream, errors:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

        with stream, errors:
            feeding, complaining = _in_background(feed), _in_background(forward, errors, self.STDERR)
            forward(stream, self.STDOUT)
            complaining.join()
            status = shell.wait()
            send(self.EXIT, bytes([0x80 | -status if status < 0 else status]))
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            feeding.join()
