"""From a device's address to the command that opens a shell there."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from tropc.errors import TropcError

FORMS = "ssh://[user@]host[:port] and adb://[serial]"
CONNECT_SECONDS = 30
# As long as sshd waits for a password.
_PROMPT_SECONDS = 120

# ssh pastes both names into a ProxyCommand, so they hold nothing that a shell or an option parser reads.
_SSH = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?"
    r"(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*(?:%\w[\w.-]*)?)\])"
    r"(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)
# A serial may be a network address, or an mDNS name with a space and brackets. adb hands it to no shell.
_ADB = re.compile(r"adb://(?P<serial>(?!-)[ -~]*?)/?")

_SSH_REMEDIES = {
    "IDENTIFICATION HAS CHANGED": "If the device was reinstalled, remove its old key with ssh-keygen -R.",
    "Host key verification failed": "Connect once with ssh, and accept the key if its fingerprint is right.",
    "Permission denied (": "Check the user's name, and install your key with ssh-copy-id.",
    "ssh: ": "Check the address, and that the device is on and runs an ssh server.",
}
_ADB_REMEDIES = {
    "unauthorized": "Unlock the device, and allow USB debugging from this computer.",
    "offline": "Plug it in again, or run `adb reconnect offline`.",
    "more than one": "Choose one with adb://SERIAL. `adb devices` lists them.",
    "no devices": "Plug one in, and turn on USB debugging in its developer options.",
    "' not found": "`adb devices` lists the serials. A device on the network needs `adb connect` first.",
    "insufficient permissions": "Install the udev rules for Android devices, and join the plugdev group.",
    "pty": "The device needs Android 7 or later.",
    "PTY": "The device needs Android 7 or later.",
}


@dataclass(frozen=True)
class Address:
    """`command` runs `sh` on the device. `remedies` are for what it prints when it cannot."""

    name: str
    command: list[str]
    package: str
    remedies: Mapping[str, str]
    may_prompt: bool = False

    @property
    def connect_seconds(self) -> float:
        return _PROMPT_SECONDS if self.may_prompt else CONNECT_SECONDS


def _ssh(device: str, parts: re.Match[str]) -> Address:
    may_prompt = bool(sys.stdin and not sys.stdin.closed and sys.stdin.isatty())
    # The user's configuration decides on keys and hosts. These only undo what suits a login and not a pipe.
    options = ["RemoteCommand=none", "ClearAllForwardings=yes", "PermitLocalCommand=no"]
    options += ["BatchMode=yes"] * (not may_prompt)
    command = ["ssh", "-T", "-a", "-x", "-e", "none", *(f"-o{option}" for option in options)]
    for flag, value in (("-l", parts["user"]), ("-p", parts["port"])):
        command += [flag, value] if value else []
    command += ["--", parts["host"] or parts["ipv6"], "sh"]
    return Address(device, command, "OpenSSH's client", _SSH_REMEDIES, may_prompt)


def parse_address(device: str) -> Address:
    if device == "local":
        return Address(device, ["sh"], "a shell", {})
    if (parts := _SSH.fullmatch(device)) and 0 < int(parts["port"] or 22) < 2**16:
        return _ssh(device, parts)
    if parts := _ADB.fullmatch(device):
        chosen = ["-s", parts["serial"]] if parts["serial"] else []
        # Without a terminal, adb passes every byte as it is, and keeps stderr apart.
        command = ["adb", *chosen, "shell", "-T", "sh"]
        return Address(device, command, "Android's platform tools", _ADB_REMEDIES)
    raise TropcError(f"--device: {device!r} is not a valid address. The forms are {FORMS}.")
