"""One RabbitMQ node: its files, its environment and its process."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.management import MANAGEMENT_PORT_OFFSET
from tests.support.ports import LOOPBACK, is_listening, reserved_port
from tests.support.tether import TetheredProcess
from tests.support.waiting import wait_until

START_TIMEOUT = 150

# Idle schedulers sleep instead of spinning, and nobody starts an epmd that the cluster would not stop.
ERLANG_FLAGS = "+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"

_BOOT_FINISHED = re.compile(r"completed with \d+ plugins|Server startup complete")

_HOME_IN_CHROOT = Path("/mnt")
_ENTER_CHROOT = f"""
set -e
tree=$1 home=$2
shift 2
for shared in /dev /proc /etc/hosts; do
    mount --rbind "$shared" "$tree$shared"
done
mount --bind "$home" "$tree{_HOME_IN_CHROOT}"
exec chroot "$tree" "$@"
"""


@dataclass(frozen=True)
class Tls:
    """PEM files for a node's TLS listener."""

    ca: str | Path
    cert: str | Path
    key: str | Path
    require_client_cert: bool = False


class Node:
    """Made by `Cluster`, whose exit stack `cleanup` kills the node and releases its ports."""

    def __init__(self, installation, folder, epmd_port, tls, cleanup):
        self.port = cleanup.enter_context(reserved_port(companion_offset=MANAGEMENT_PORT_OFFSET))
        self.management_port = self.port + MANAGEMENT_PORT_OFFSET
        self.tls_port = cleanup.enter_context(reserved_port()) if tls else None
        self.url = f"amqp://guest:guest@{LOOPBACK}:{self.port}/"
        self.name = f"leveret{self.port}@localhost"
        self.folder = folder
        self._home = _HOME_IN_CHROOT if installation.chroot else folder
        self._distribution_port = cleanup.enter_context(reserved_port())
        self._epmd_port = epmd_port
        self._installation = installation
        self._tls = tls
        self._server = None
        cleanup.callback(self.kill)

    def configure(self, cookie, peers, plugins, config):
        self.folder.mkdir()
        cookie_file = self.folder / ".erlang.cookie"
        cookie_file.write_text(cookie)
        cookie_file.chmod(0o600)
        (self.folder / "enabled_plugins").write_text(f"[{','.join(['rabbitmq_management', *plugins])}].\n")
        settings = {
            "listeners.tcp.default": f"{LOOPBACK}:{self.port}",
            "management.tcp.ip": LOOPBACK,
            "management.tcp.port": self.management_port,
            "distribution.listener.interface": LOOPBACK,
            **self._cluster_settings(peers),
        }
        if self._tls:
            for name in ("ca", "cert", "key"):
                shutil.copyfile(getattr(self._tls, name), self.folder / f"{name}.pem")
            settings |= self._tls_settings()
        lines = [*(f"{key} = {value}" for key, value in settings.items()), *config.splitlines()]
        (self.folder / "rabbitmq.conf").write_text("".join(f"{line.strip()}\n" for line in lines))

    def start(self, wait=True):
        """Nodes that need each other to boot are started with `wait=False`, then waited for."""
        if not (self._server and self._server.running):
            self._server = TetheredProcess(
                self._command("rabbitmq-server"),
                log=self.folder / "console.log",
                env=self._environment(),
                cwd=self.folder,
            )
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self):
        def ready():
            self._server.check_running()
            # The ports open before the boot ends, and a vhost made in between never starts on this node.
            booted = _BOOT_FINISHED.search(self._server.output())
            return booted and all(map(is_listening, self._client_ports()))

        try:
            wait_until(ready, START_TIMEOUT)
        except AssertionError:
            raise RuntimeError(f"{self.name} did not start in time:\n{self._server.output()}") from None

    def kill(self):
        """Send SIGKILL. The data stays, for a later `start`.

        A lone 4.0 node loses the messages of a quorum queue declared just before, even confirmed ones.
        """
        if self._server:
            self._server.stop()
            self._server = None
            wait_until(lambda: not any(map(is_listening, [*self._client_ports(), self._distribution_port])))

    def ctl(self, *args):
        """Run rabbitmqctl on this node, and return what it printed."""
        result = subprocess.run(
            self._command("rabbitmqctl", *map(str, args)),
            env=self._environment(),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=START_TIMEOUT,
        )
        if result.returncode != 0:
            raise RuntimeError(f"rabbitmqctl {args} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def _client_ports(self):
        return filter(None, [self.port, self.management_port, self.tls_port])

    def _cluster_settings(self, peers):
        if not peers:
            return {}
        members = enumerate([*peers, self], start=1)
        return {
            "cluster_formation.peer_discovery_backend": "classic_config",
            **{f"cluster_formation.classic_config.nodes.{number}": node.name for number, node in members},
        }

    def _tls_settings(self):
        return {
            "listeners.ssl.default": f"{LOOPBACK}:{self.tls_port}",
            "ssl_options.cacertfile": self._home / "ca.pem",
            "ssl_options.certfile": self._home / "cert.pem",
            "ssl_options.keyfile": self._home / "key.pem",
            "ssl_options.verify": "verify_peer",
            "ssl_options.fail_if_no_peer_cert": str(self._tls.require_client_cert).lower(),
        }

    def _command(self, script, *args):
        command = [str(self._installation.scripts / script), *args]
        if not self._installation.chroot:
            return command
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        enter = ["sh", "-c", _ENTER_CHROOT, "sh", str(self._installation.chroot), str(self.folder)]
        return ["unshare", "--mount", *as_root, *enter, *command]

    def _environment(self):
        """Name every file, so that nothing is read from or written to the system's own broker."""
        files = {
            "ADVANCED_CONFIG_FILE": "advanced.config",
            "CONF_ENV_FILE": "rabbitmq-env.conf",
            "CONFIG_FILE": "rabbitmq.conf",
            "ENABLED_PLUGINS_FILE": "enabled_plugins",
            "LOG_BASE": "log",
            "MNESIA_BASE": "data",
        }
        return {
            **{f"RABBITMQ_{variable}": str(self._home / name) for variable, name in files.items()},
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_FLAGS": ERLANG_FLAGS,
            "ERL_CRASH_DUMP_SECONDS": "0",
            "HOME": str(self._home),
            "LANG": "C.UTF-8",
            "PATH": os.pathsep.join([*os.get_exec_path(), "/usr/bin", "/usr/sbin"]),
        }
