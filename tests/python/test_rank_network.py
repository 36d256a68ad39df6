"""How ranks find and trust each other: launchers, strangers, and two machines on a faulty link."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest
from ranks import Job, free_port


@pytest.fixture
def job(kiln, tmp_path):
    return Job(kiln, tmp_path)


def sockets_of(process, options):
    """The local addresses and ports of a process's sockets, as `ss` shows them."""
    shown = subprocess.run(["ss", options], capture_output=True, text=True, check=True).stdout
    places = [line.split()[3] for line in shown.splitlines() if f"pid={process.pid}," in line]
    return [(place.rpartition(":")[0], int(place.rpartition(":")[2])) for place in places]


def listening(process):
    return sockets_of(process, "-Hltnp")


def await_listener(process):
    while not (places := listening(process)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return places[0]


def knock(place):
    """Connects as a scanner or a lost client would. The last connection stays open, and silent."""
    for sent in (b"", b"GET / HTTP/1.1\r\n\r\n", b"kiln\0\3\1\0\xff\xff\xff\xff", b"\xff" * 4096):
        with socket.create_connection(place) as stray, contextlib.suppress(ConnectionError):
            stray.sendall(sent)
    return socket.create_connection(place)


def test_an_interactive_slurm_shell_is_one_process(kiln, job):
    env = job.env | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1234"}
    env |= {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_JOB_ID": str(os.getpid())}
    command = job.command("run", "--dry-run", "--rank-timeout", 1)

    def under(shell, *more, **options):
        before = ["sh", "-c", f"export SLURM_TASK_PID=$$; {shell}", "sh"]
        return kiln.run(*command, *more, before=before, env=env, **options)

    terminal, shells_end = os.openpty()
    assert "on CPU" in under('"$@"; exit $?', stdin=shells_end).stdout
    assert "2 × CPU" in under('"$@"; exit $?', "--gpus", 2, stdin=shells_end).stdout
    # An srun from that shell hands the variable on to tasks, which are kiln or a script around it.
    assert "did not turn up" in under('exec "$@"', stdin=shells_end, status=1).stderr
    assert "did not turn up" in under('"$@"; exit $?', stdin=subprocess.PIPE, status=1).stderr
    os.close(terminal)
    os.close(shells_end)


@pytest.mark.heavy
def test_torchrun_starts_ranks(kiln, job):
    kiln.run(*job.command("1"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--no-python"]
    done = kiln.run(*job.command("2", "--rank-timeout", 60), before=torchrun, env=job.env)
    assert done.stdout.count("Validation loss") == 1
    job.assert_same_losses("2", "1")


def test_local_ranks_keep_to_loopback_and_outlast_strangers(kiln, job):
    endless = job.command("run", "--steps", 10**6, "--keep", 2)
    env = job.env | {"MASTER_ADDR": socket.gethostname(), "MASTER_PORT": free_port()}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "KILN_SECRET": "glaze"}
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(job.started(endless, env | {"RANK": "0"}))
        place = await_listener(root)
        assert place[0] == "127.0.0.1"
        stack.enter_context(knock(place))
        # With the right secret, a rank that disagrees on the job's size would end the job.
        for secret in ("clay", ""):
            wrong = env | {"RANK": "1", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
            done = kiln.run(*endless, env=wrong | {"KILN_SECRET": secret}, status=2)
            assert "KILN_SECRET differs" in done.stderr
        second = stack.enter_context(job.started(endless, env | {"RANK": "1"}))
        job.await_checkpoint("run", root)
        # Once the ranks have met, no port stays open, and all their connections are on loopback.
        assert listening(root) + listening(second) == []
        for rank in (root, second):
            assert {address for address, _ in sockets_of(rank, "-Htnp")} == {"127.0.0.1"}
        metrics = job.folder / "run" / "metrics.jsonl"
        size = metrics.stat().st_size
        while metrics.stat().st_size < size + 2000:
            assert root.poll() is None, root.stderr.read()
            time.sleep(0.02)
        second.terminate()
        assert "which is saved" in root.communicate(timeout=60)[1]


def test_ranks_beyond_loopback_refuse_to_start_without_a_secret(kiln, job, machines):
    by_hand = {"MASTER_ADDR": "192.0.2.1", "WORLD_SIZE": "2", "KILN_SECRET": ""}
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "192.0.2.[1-2]"}
    for rank in (0, 1):
        before = ["ip", "netns", "exec", machines.names[rank]]
        for env in (by_hand | {"RANK": str(rank)}, slurm | {"SLURM_PROCID": str(rank)}):
            command = job.command("run", "--rank-timeout", 1)
            done = kiln.run(*command, env=job.env | env, before=before, status=2)
            assert "KILN_SECRET" in done.stderr


def test_a_shared_folder_carries_a_secret_that_only_its_owner_reads(kiln, job):
    def llmc(rank, folder):
        return [
            "llmc",
            "--device",
            "cpu",
            "-pn",
            2,
            "-pg",
            2,
            "-pi",
            "fs",
            "-pf",
            folder,
            "-pr",
            rank,
        ]

    file, forged = job.folder / "kiln_rank_0.txt", job.folder / "forged" / "kiln_rank_0.txt"
    with job.started(llmc(0, job.folder), job.env, cwd=job.folder) as root:
        while not file.exists():
            assert root.poll() is None, root.stderr.read()
            time.sleep(0.02)
        assert file.stat().st_mode & 0o077 == 0
        key, port, secret, *hosts = file.read_text().split()
        assert re.fullmatch("[0-9a-f]{32}", secret)
        forged.parent.mkdir()
        forged.write_text(" ".join([key, port, "0" * 32, *hosts]))
        done = kiln.run(*llmc(1, forged.parent), env=job.env, cwd=job.folder, status=2)
        assert "rank 0 has refused rank 1" in done.stderr


class TwoMachines:
    """Two network namespaces with names of their own, joined only by a virtual cable."""

    def __init__(self, job):
        self.job, self.names = job, [f"kiln{os.getpid()}-{i}" for i in (0, 1)]

    def ip(self, machine, words):
        subprocess.run(["ip", "-n", self.names[machine], *words.split()], check=True)

    def connect(self):
        self.ip(0, f"link add cable type veth peer name cable netns {self.names[1]}")
        for machine in (0, 1):
            self.ip(machine, f"address add 192.0.2.{machine + 1}/24 dev cable")
            self.ip(machine, "link set cable up")
            self.ip(machine, "link set lo up")

    @contextlib.contextmanager
    def ranks(self, command, machines=(0, 1), around_root=()):
        env = self.job.env | {"MASTER_ADDR": "192.0.2.1", "WORLD_SIZE": str(len(machines))}
        env["KILN_SECRET"] = "glaze"
        with contextlib.ExitStack() as stack:
            processes = []
            for rank, machine in enumerate(machines):
                before = ["ip", "netns", "exec", self.names[machine], "unshare", "--uts", "sh"]
                before += ["-c", f'hostname machine{machine} && exec "$@"', "sh"]
                before += around_root if rank == 0 else []
                started = self.job.started(command, env | {"RANK": str(rank)}, before=before)
                processes.append(stack.enter_context(started))
            yield processes


@pytest.fixture
def machines(job):
    both = TwoMachines(job)
    with contextlib.ExitStack() as stack:
        for name in both.names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("cannot make network namespaces here")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        both.connect()
        yield both


def test_two_machines_give_one_ranks_losses(kiln, job, machines):
    kiln.run(*job.command("1"))
    with machines.ranks(job.command("3"), machines=(0, 0, 1)) as ranks:
        errors = [rank.communicate(timeout=60)[1] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0, 0], errors
    job.assert_same_losses("3", "1")


def test_a_link_that_goes_down_ends_both_machines(kiln, job, machines):
    endless = job.command("run", "--steps", 10**6, "--keep", 2, "--rank-timeout", 4)
    with machines.ranks(endless) as ranks:
        job.await_checkpoint("run", ranks[0])
        machines.ip(1, "link set cable down")
        for rank in ranks:
            assert "has been silent" in rank.communicate(timeout=60)[1]
            assert rank.returncode == 1
    done = kiln.run("eval", "--model", job.folder / "run", "--data", job.data, "--device", "cpu")
    assert "damaged" not in done.stderr


def test_a_stuck_rank_is_named_on_the_other_machine(job, machines):
    """Rank 0's main thread hangs in a write, as on a lost disk, while its heartbeats go on."""
    if not shutil.which("strace"):
        pytest.skip("there is no strace")
    strace = ["strace", "--output=/dev/null", f"--trace-path={job.folder}/run/metrics.jsonl"]
    strace += ["--inject=write:delay_enter=100s:when=3"]
    command = job.command("run", "--rank-timeout", 4, "--save-every", 0)
    with machines.ranks(command, around_root=strace) as ranks:
        assert re.search("hangs.* wait for rank 0", ranks[1].communicate(timeout=60)[1])
        assert ranks[1].returncode == 1
