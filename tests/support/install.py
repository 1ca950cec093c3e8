"""Find the servers that tests start, and install the missing ones.

`python -m tests.support.install` does so ahead of a run, where no test's time limit applies.
"""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ASYNCAPI_SPECS = "6.11.1"
DEBIAN_SUITES = {"4.0": "trixie", "4.3": "forky"}
DEBIAN_RABBITMQ_SCRIPTS = Path("/usr/lib/rabbitmq/bin")


@dataclass(frozen=True)
class RabbitInstallation:
    scripts: Path
    chroot: Path | None = None


def default_rabbitmq_version():
    return os.environ.get("LEVERET_TEST_RABBITMQ") or "system"


def ensure_rabbitmq(version):
    if version in DEBIAN_SUITES:
        return RabbitInstallation(DEBIAN_RABBITMQ_SCRIPTS, chroot=_ensure_debian_tree(version))
    if version != "system":
        raise ValueError(f"unknown RabbitMQ version {version!r}: choose system, {', '.join(DEBIAN_SUITES)}")
    return RabbitInstallation(_ensure(_find_rabbitmq, apt="rabbitmq-server", brew="rabbitmq"))


def ensure_postgres():
    """Return the folder that holds PostgreSQL's programs."""
    return _ensure(_find_postgres, apt="postgresql", brew="postgresql@17")


def ensure_redis():
    """Return the folder that holds Redis's programs."""
    return _ensure(lambda: _folder_of("redis-server", []), apt="redis-server", brew="redis")


def ensure_chromium():
    """Return the browser's program."""
    return _ensure(_find_chromium, apt="chromium", brew="chromium")


def ensure_asyncapi_schemas():
    """Return the archive of the npm package in which AsyncAPI's makers publish its JSON schemas."""
    archive = _cache_folder() / f"asyncapi-specs-{ASYNCAPI_SPECS}.tgz"
    with _lock("asyncapi-specs"):
        if not archive.exists():
            package = f"@asyncapi/specs@{ASYNCAPI_SPECS}"
            _announce(f"{package} is missing: fetching it with npm into {archive.parent}")
            npm = _ensure(lambda: _folder_of("npm", []), apt="npm", brew="node") / "npm"
            with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
                _run(str(npm), "pack", package, "--ignore-scripts", "--pack-destination", folder)
                Path(folder, archive.name).rename(archive)
    return archive


def _find_rabbitmq():
    # Debian's command on PATH is a wrapper that switches to the account and data of the system service.
    return _folder_of("rabbitmq-server", [DEBIAN_RABBITMQ_SCRIPTS, *_homebrew_folders("rabbitmq/sbin")])


def _find_postgres():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return _folder_of("initdb", [*debian, *_homebrew_folders("postgresql*/bin")])


def _find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def _find_debootstrap():
    return _folder_of("debootstrap", [Path("/usr/sbin")])


def _folder_of(program, likely_folders):
    found = shutil.which(program, path=os.pathsep.join([*map(str, likely_folders), *os.get_exec_path()]))
    return Path(found).parent if found else None


def _homebrew_folders(pattern):
    brew = shutil.which("brew")
    return sorted(Path(brew).parent.parent.glob(f"opt/{pattern}"), reverse=True) if brew else []


def _ensure(find, *, apt, brew=None):
    if found := find():
        return found
    with _lock("packages"):
        if not find():
            _install_package(apt, brew)
    if found := find():
        return found
    raise RuntimeError(f"{apt} was installed, but its programs cannot be found")


def _install_package(apt, brew):
    if shutil.which("apt-get"):
        _announce(f"{apt} is missing: installing it with apt-get")
        _run_as_root("apt-get", "update")
        _run_as_root("apt-get", "install", "--yes", "--no-install-recommends", apt)
    elif brew and shutil.which("brew"):
        _announce(f"{brew} is missing: installing it with Homebrew")
        _run("brew", "install", brew)
    else:
        raise RuntimeError(f"{apt} is missing and no supported package manager offers it: install it by hand")


def _ensure_debian_tree(version):
    """Unpack a minimal Debian, since each RabbitMQ needs an Erlang and a libc of its own time."""
    suite = DEBIAN_SUITES[version]
    tree = _cache_folder() / f"rabbitmq-{version}"
    with _lock(tree.name):
        if tree.exists():
            return tree
        if not shutil.which("apt-get"):
            raise RuntimeError(f"RabbitMQ {version} is unpacked from Debian {suite}, which needs apt-get")
        _announce(f"RabbitMQ {version} is missing: unpacking it from Debian {suite} into {tree}")
        debootstrap = _ensure(_find_debootstrap, apt="debootstrap") / "debootstrap"
        unfinished = f"{tree}.unfinished"
        _run_as_root("rm", "-rf", "--one-file-system", unfinished)
        # In a mount namespace of its own, an interrupted debootstrap leaves nothing mounted.
        # The "sid" script suits every suite, also those newer than this debootstrap.
        options = ["--variant=minbase", "--include=rabbitmq-server"]
        arguments = [suite, unfinished, _debian_mirror(), "sid"]
        _run_as_root("unshare", "--mount", str(debootstrap), *options, *arguments)
        # A mount point for the file of the same name, which a node without root could not make.
        _run_as_root("touch", f"{unfinished}/etc/hosts")
        _run_as_root("mv", unfinished, str(tree))
    return tree


def _debian_mirror():
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    if not _run(*query).split():
        _run_as_root("apt-get", "update")
    mirrors = _run(*query).split()
    if not mirrors:
        raise RuntimeError("apt's configuration names no Debian mirror")
    return mirrors[0]


def _cache_folder():
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "leveret"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def _lock(name):
    with open(_cache_folder() / f"{name}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _announce(message):
    print(message, file=sys.stderr, flush=True)


def _run_as_root(*command):
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    return _run(*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *command)


def _run(*command):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"`{shlex.join(command)}` failed:\n{(result.stdout + result.stderr)[-4000:]}")
    return result.stdout


if __name__ == "__main__":
    ensure_rabbitmq(default_rabbitmq_version())
    ensure_postgres()
    ensure_redis()
    ensure_chromium()
    ensure_asyncapi_schemas()
