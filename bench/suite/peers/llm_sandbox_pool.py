"""llm-sandbox's pool on Podman. Arguments: Podman's socket, then the command."""

import shlex
import sys
import time

from arrivals import Mark, serve
from llm_sandbox import SandboxBackend
from llm_sandbox.pool import PoolConfig, PooledSandboxSession, create_pool_manager
from podman import PodmanClient

client = PodmanClient(base_url=sys.argv[1])
for _ in range(1200):
    try:
        client.ping()
        break
    except OSError:
        time.sleep(0.1)

# At its best: containers are never recycled, and no environment is installed in them.
pool = create_pool_manager(
    client=client,
    backend=SandboxBackend.PODMAN,
    config=PoolConfig(min_pool_size=8, max_pool_size=12, max_container_uses=None, idle_timeout=None),
    image="localhost/python",
    runtime_configs={"network_mode": "none", "command": ["sleep", "infinity"]},
    skip_environment_setup=True,
)


def cycle(mark: Mark) -> None:
    with PooledSandboxSession(pool_manager=pool) as session:
        mark("acquired")
        result = session.execute_command(shlex.join(sys.argv[2:]))
        mark("ran")
    if result.exit_code != 0:
        raise RuntimeError(result.stderr)


serve(cycle)
