"""The real ssh and adb clients, end to end."""

import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tropc
from tests.conftest import require
from tests.model_set import TROPICAL
from tests.runtime.devices.boards import eventually
from tropc import TropcError
from tropc.runtime import load
from tropc.runtime.bench import Bench
from tropc.runtime.devices import address, connection
from tropc.runtime.devices.address import parse_address
from tropc.runtime.meters import trials

FOR_EVER = 1e6
WORKING_FOR_EVER = """
import sys, numpy
from tropc.runtime.bench import Bench
Bench(sys.argv[1], [numpy.zeros((1, 3, 7, 6), "f")], device=sys.argv[2]).time_model(1e6)
"""


@pytest.fixture(scope="module")
def bundle():
    return TROPICAL.bundle("native")


def test_many_calls_and_bundles_share_one_connection_and_leave_nothing(remote, board, bundle):
    server, device = remote
    network, other = load(bundle, device=device), load(bundle, threads=2, device=device)
    assert network.device == device
    for samples in (1, 3, 2, 2):
        TROPICAL.check(network(TROPICAL.input[:samples]), samples)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda each: each(TROPICAL.input), [network, other] * 4):
            TROPICAL.check(result)
    assert len(server.sessions) == len(board.runners()) == 1
    assert not list(board.tmp.iterdir())
    del network, other
    gc.collect()
    board.assert_clean()


def test_every_byte_arrives_in_a_batch_larger_than_any_buffer(remote, bundle):
    x = np.random.default_rng(0).integers(0, 256, (6000, 3, 7, 6 * 4), np.uint8)
    x[..., :4] = list(b"\n~.\r")  # which would end a session on a terminal
    x = np.nan_to_num(x.view(np.float32))
    np.testing.assert_array_equal(load(bundle, device=remote[1])(x), load(bundle)(x))


def test_the_library_travels_once(sshd, bundle):
    network = load(bundle, device=sshd.address)
    network(TROPICAL.input)
    before = sshd.sent
    network(TROPICAL.input)
    assert TROPICAL.input.nbytes < sshd.sent - before < TROPICAL.input.nbytes + 1000


def test_verify_and_the_command_take_an_address(sshd, board, bundle, tmp_path):
    verified = tropc.verify(bundle, TROPICAL.file, device=sshd.address)
    assert (verified.passed, verified.device) == (True, sshd.address)
    np.save(tmp_path / "x.npy", TROPICAL.input)
    command = [sys.executable, "-m", "tropc", "run", bundle, tmp_path / "x.npy", "--device", sshd.address]
    report = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    TROPICAL.check(np.float32(report["outputs"][0]["values"]))


def test_a_profile_is_taken_on_the_device(remote, board, bundle, monkeypatch):
    monkeypatch.setattr(trials, "SYSFS", str(board.folder))
    board.program("getprop", "case $1 in *release) echo 15;; *model) echo Pixel 9;; esac")
    server, device = remote
    report = tropc.profile(bundle, bundle, device=device, seconds=0.01, instructions=False)
    for profile in report["bundles"]:
        assert (profile["device"], profile["machine"]["name"]) == (device, "Pixel 9")
        assert profile["time"]["median_seconds"] > 0
        assert any("no power meter" in note for note in profile["notes"])
    assert len(server.sessions) == 1


def test_a_connection_that_drops_during_a_run_ends_it_on_both_sides(remote, board, bundle):
    server, device = remote
    network, bench = load(bundle, device=device), Bench(bundle, [TROPICAL.input], 3, device)
    with ThreadPoolExecutor() as pool:
        timing = pool.submit(bench.time_model, FOR_EVER)
        eventually(board.is_working)
        server.drop()
        with pytest.raises(TropcError, match="connection was lost"):
            timing.result()
    board.assert_clean()
    with pytest.raises(TropcError, match="Load the bundle again"):
        network(TROPICAL.input)
    TROPICAL.check(load(bundle, device=device)(TROPICAL.input))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_device_stops_when_tropc_is_interrupted_or_killed(remote, board, bundle, number):
    command = [sys.executable, "-c", WORKING_FOR_EVER, bundle, remote[1]]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: len(board.runners()) == 1 and board.is_working())
        finally:
            process.send_signal(number)
    board.assert_clean()


def test_a_stalled_link_times_out(sshd, bundle, monkeypatch):
    network = load(bundle, device=sshd.address)
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(connection, "_CLOSING_SECONDS", 0.1)
    sshd.flowing.clear()
    with pytest.raises(TropcError, match=r"no answer for 0\.1 s"):
        network(TROPICAL.input)


def test_a_server_that_never_greets_times_out(sshd, bundle, monkeypatch):
    monkeypatch.setattr(address, "CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(connection, "_CLOSING_SECONDS", 0.1)
    sshd.flowing.clear()
    with pytest.raises(TropcError, match="no answer"):
        load(bundle, device=sshd.address)


@pytest.mark.parametrize(
    ("death", "message"), [(signal.SIGKILL, "want of memory"), (signal.SIGILL, "lacks an instruction")]
)
def test_the_runners_death_is_explained(remote, board, bundle, death, message):
    network = load(bundle, device=remote[1])
    os.kill(*board.runners(), death)
    with pytest.raises(TropcError, match=message):
        network(TROPICAL.input)


@pytest.mark.parametrize(
    ("known", "user", "message"),
    [
        (None, "user", "accept the key if its fingerprint is right"),
        ("stranger.pub", "user", "remove its old key"),
        ("host.pub", "stranger", "ssh-copy-id"),
    ],
)
def test_host_keys_and_logins_are_checked(sshd, keys, board, bundle, known, user, message):
    sshd.trust(known and keys / known)
    sshd.log_in_with(keys / user)
    before = (board.folder / "known_hosts").read_text()
    with pytest.raises(TropcError, match=f"cannot connect.*{message}"):
        load(bundle, device=sshd.address)
    assert (board.folder / "known_hosts").read_text() == before


def test_on_a_terminal_ssh_asks_about_an_unknown_host(sshd, board, bundle):
    sshd.trust(None)
    ours, theirs = os.openpty()
    program = "import sys, tropc.runtime; tropc.runtime.load(sys.argv[1], device=sys.argv[2])"
    command = [require("setsid"), "--ctty", "--wait", sys.executable, "-c", program, bundle, sshd.address]
    with subprocess.Popen(command, stdin=theirs) as process, os.fdopen(ours, "r+b", 0) as terminal:
        os.close(theirs)
        shown = b""
        while b"(yes/no" not in shown:
            shown += terminal.read(1000)
        terminal.write(b"yes\n")
        assert process.wait() == 0
    assert "ssh-ed25519" in (board.folder / "known_hosts").read_text()


def test_a_login_that_gives_no_shell_is_quoted(sshd, board, bundle):
    board.program("log-in", "echo This account is currently not available.")
    with pytest.raises(TropcError, match=r"(?s)gives you a shell.*not available"):
        load(bundle, device=sshd.address)


def test_what_a_background_job_prints_is_never_taken_for_a_result(sshd, board, bundle):
    network = load(bundle, device=sshd.address)
    (runner,) = board.runners()
    Path(f"/proc/{runner}/fd/1").write_text("You have new mail.\n")
    with pytest.raises(TropcError, match="another program writes"):
        network(TROPICAL.input)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_keeps_off_its_parents_connection(adb, bundle):
    def in_child():
        with pytest.raises(TropcError, match="fork"):
            network(TROPICAL.input)
        TROPICAL.check(load(bundle, device="adb://")(TROPICAL.input))

    network, _ = load(bundle, device="adb://"), TROPICAL.expected
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    TROPICAL.check(network(TROPICAL.input))


@pytest.mark.parametrize(
    ("devices", "device", "message"),
    [
        ({}, "adb://", "turn on USB debugging"),
        ({"a": "device", "b": "device"}, "adb://", "adb://SERIAL"),
        ({"a": "device"}, "adb://b", "lists the serials"),
        (
            {"a": "unauthorized.\nThis adb server's $ADB_VENDOR_KEYS is not set"},
            "adb://a",
            "allow USB debugging",
        ),
        ({"a": "offline"}, "adb://", "adb reconnect"),
    ],
)
def test_adb_says_why_it_has_no_device(adb, bundle, devices, device, message):
    adb.devices = devices
    with pytest.raises(TropcError, match=f"cannot connect.*{message}"):
        load(bundle, device=device)


def test_a_phone_whose_shell_would_alter_bytes_is_refused(adb, bundle):
    adb.features = "cmd"
    with pytest.raises(TropcError, match="Android 7"):
        load(bundle, device="adb://")


@pytest.mark.parametrize("serial", ["192.0.2.1:5555", "adb-1A (2)._adb-tls-connect._tcp", "a;b `c` $(d) 'e"])
def test_a_serial_stays_text(adb, bundle, serial):
    adb.devices[serial] = "device"
    TROPICAL.check(load(bundle, device=f"adb://{serial}")(TROPICAL.input))
    assert adb.served == [serial]


@pytest.mark.parametrize(
    "device",
    [
        *("ssh://", "ssh://-V", "ssh://-l@host", "ssh://me@-V", "ssh://a b", "ssh://a;b", "ssh://$(a)@host"),
        *("ssh://host\n", "ssh://me:secret@host", "ssh://host:0", "ssh://host:65536", "ssh://host:ssh"),
        *("ssh://host/folder", "ssh://%h", "adb://-d", "adb://a\nb", "adb://a\0"),
    ],
)
def test_a_doubtful_address_is_refused(device):
    with pytest.raises(TropcError, match="not a valid address"):
        parse_address(device)


@pytest.mark.parametrize(
    ("device", "ending"),
    [
        ("ssh://my-pi", "-- my-pi sh"),
        ("ssh://me@example.org@pi.local:2222/", "-l me@example.org -p 2222 -- pi.local sh"),
        ("ssh://pi@[fe80::1%eth0]:22", "-l pi -p 22 -- fe80::1%eth0 sh"),
    ],
)
def test_the_parts_of_an_address_become_arguments(device, ending):
    assert parse_address(device).command[-len(ending.split()) :] == ending.split()


@pytest.mark.parametrize(("device", "message"), [("ssh://host", "OpenSSH"), ("adb://", "platform tools")])
def test_a_missing_client_is_named(board, bundle, monkeypatch, device, message):
    monkeypatch.setenv("PATH", str(board.bin))
    with pytest.raises(TropcError, match=message):
        load(bundle, device=device)
