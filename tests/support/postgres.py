"""A throwaway PostgreSQL server on loopback."""

import os
import pwd
import signal
import subprocess
from contextlib import ExitStack

from tests.support.install import ensure_postgres
from tests.support.ports import LOOPBACK, reserved_port
from tests.support.tether import TetheredProcess, tethered_folder
from tests.support.waiting import wait_until


class Postgres:
    def __init__(self):
        self._server = None

    def __enter__(self):
        self._programs = ensure_postgres()
        with ExitStack() as cleanup:
            self.port = cleanup.enter_context(reserved_port())
            self.url = f"postgresql://postgres@{LOOPBACK}:{self.port}/postgres"
            self._folder = cleanup.enter_context(tethered_folder("leveret-postgres-"))
            self._process_options = {"cwd": self._folder, "env": {"LC_ALL": "C", "PGDATA": "data"}}
            if os.geteuid() == 0:
                self._drop_privileges()
            self._create_database()
            cleanup.callback(self.stop)
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def start(self):
        if self._server:
            return
        options = ["-h", LOOPBACK, "-p", self.port, "--unix_socket_directories=", "--fsync=off"]
        self._server = TetheredProcess(
            [self._programs / "postgres", *options],
            log=self._folder / "console.log",
            # PostgreSQL's fast shutdown. SIGKILL would leak its shared memory.
            stop_signal=signal.SIGINT,
            **self._process_options,
        )
        wait_until(self._accepts_connections, timeout=60)

    def stop(self):
        """Disconnect all clients and shut down. The data stays, for a later `start`."""
        if self._server:
            self._server.stop()
            self._server = None

    def _drop_privileges(self):
        """PostgreSQL refuses to run as root."""
        nobody = pwd.getpwnam("nobody")
        os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
        self._process_options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _create_database(self):
        result = self._run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
        if result.returncode != 0:
            raise RuntimeError(f"initdb failed:\n{result.stdout}{result.stderr}")

    def _accepts_connections(self):
        self._server.check_running()
        return self._run("pg_isready", "--dbname", self.url).returncode == 0

    def _run(self, program, *args):
        command = [self._programs / program, *args]
        return subprocess.run(command, capture_output=True, text=True, **self._process_options)
