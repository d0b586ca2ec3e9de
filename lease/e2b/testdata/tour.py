"""Makes each kind of call of the synchronous Python SDK, and fails at the first wrong answer."""

import time
import urllib.error
import urllib.request
from collections.abc import Callable

from e2b import CommandExitException, FilesystemEventType, FileType, PtySize, Sandbox, SandboxQuery, TimeoutException


def failure(call: Callable[[], object]) -> Exception:
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("the call succeeded")


def commands(box: Sandbox) -> None:
    assert box.commands.run("echo $GREETING $PWD; sudo id -un").stdout == "hello /home/user\nroot\n"
    assert box.commands.run("pwd", user="root").stdout == "/root\n"
    exited = failure(lambda: box.commands.run("echo why >&2; exit 3"))
    assert isinstance(exited, CommandExitException) and (exited.exit_code, exited.stderr) == (3, "why\n"), exited
    assert isinstance(failure(lambda: box.commands.run("sleep 600", timeout=1)), TimeoutException)
    assert "/nowhere" in str(failure(lambda: box.commands.run("true", cwd="/nowhere")))

    cat = box.commands.run("cat", background=True, stdin=True)
    assert cat.pid in [p.pid for p in box.commands.list()]
    box.commands.send_stdin(cat.pid, "in")
    box.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "in"

    sleeper = box.commands.run("sleep 600", background=True)
    sleeper.disconnect()
    assert box.commands.connect(sleeper.pid).kill() and not box.commands.kill(sleeper.pid)

    terminal, screen = box.pty.create(PtySize(rows=24, cols=80)), bytearray()
    box.pty.resize(terminal.pid, PtySize(rows=24, cols=123))
    box.pty.send_stdin(terminal.pid, b"tput cols; exit\n")
    terminal.wait(on_pty=screen.extend)
    assert b"123" in screen, screen


def files(box: Sandbox) -> None:
    assert box.files.make_dir("work") and not box.files.make_dir("work")
    watch, name = box.files.watch_dir("work", recursive=True), 'deep/a "b".txt'
    box.files.write_files([{"path": f"work/{name}", "data": "one"}, {"path": "/opt/made/two", "data": b"\xff"}], metadata={"by": "me"})
    deadline = time.monotonic() + 60
    while not any((e.name, e.type) == (name, FilesystemEventType.CREATE) for e in watch.get_new_events()):
        assert time.monotonic() < deadline, "the watcher saw nothing"
    watch.stop()

    assert box.files.read("/opt/made/two", format="bytes") == b"\xff"
    info = box.files.get_info("/opt/made/two")
    assert (info.owner, info.size, info.metadata) == ("user", 1, {"by": "me"}), info
    box.commands.run("ln -s deep work/link")
    listed = [(e.path.removeprefix("/home/user/work/"), e.type) for e in box.files.list("~/work", depth=2)]
    assert listed == [("deep", FileType.DIR), (name, FileType.FILE), ("link", FileType.SYMLINK)], listed

    box.files.rename(f"work/{name}", "moved")
    link = box.download_url("moved", use_signature_expiration=600)
    assert urllib.request.urlopen(link).read() == b"one"
    altered = failure(lambda: urllib.request.urlopen(link.replace("moved", ".bashrc")))
    assert isinstance(altered, urllib.error.HTTPError) and altered.code == 401, altered
    box.files.remove("work")
    assert not box.files.exists("work")


def lifetime(box: Sandbox) -> None:
    box.set_timeout(3600)
    end = box.get_info().end_at
    assert Sandbox.connect(box.sandbox_id, timeout=10).get_info().end_at == end
    assert [s.sandbox_id for s in Sandbox.list(SandboxQuery(metadata=odd)).next_items()] == [box.sandbox_id]
    assert "does not support pausing" in str(failure(box.pause))

    busy = box.commands.run("x=$(head -c 8M /dev/zero | tr '\\0' x); echo; while :; do :; done", background=True, timeout=0)
    next(iter(busy))
    (sample,) = box.get_metrics()
    assert sample.cpu_used_pct > 0 and 8 << 20 < sample.mem_used < sample.mem_total and 0 < sample.disk_used < sample.disk_total, sample

    assert box.kill() and not box.kill() and not box.is_running()
    assert "was killed" in str(failure(busy.wait))


assert "memoryMB 256" in str(failure(lambda: Sandbox.create(memory_mb=4096)))
odd = {"a b&c": "50% = 1+1"}
sandbox = Sandbox.create(envs={"GREETING": "hello"}, metadata=odd, timeout=900, memory_mb=256)
commands(sandbox)
files(sandbox)
lifetime(sandbox)
