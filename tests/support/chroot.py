"""A bare Debian with chosen packages. It is built once, and stays read-only."""

import hashlib
import os
import subprocess
from pathlib import Path


class Chroot:
    """Commands run in `home`, which they see as /home/user. They see nothing else of this machine but `shared`."""

    def __init__(self, packages, home, shared=None):
        self.root = _bootstrapped(sorted(packages))
        self.home = home
        self.shared = shared or {}

    def command(self, script, **variables):
        words = ["bwrap", "--die-with-parent", "--ro-bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        words += ["--tmpfs", "/tmp", "--tmpfs", "/mnt", "--tmpfs", "/home", "--bind", self.home, "/home/user"]
        for name, folder in self.shared.items():
            words += ["--bind", folder, f"/mnt/{name}"]
        words += ["--chdir", "/home/user", "--clearenv"]
        for name, value in ({"HOME": "/home/user", "PATH": "/home/user/venv/bin:/usr/bin"} | variables).items():
            words += ["--setenv", name, value]
        return [*words, "sh", "-ec", script]

    def run(self, script, status=0, **variables):
        done = subprocess.run(self.command(script, **variables), capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
        return done


def _bootstrapped(packages):
    assert "STEPTAPE_CACHE" in os.environ, "run these tests through ./run installs"
    root = Path(os.environ["STEPTAPE_CACHE"], "chroot-" + hashlib.sha256(repr(packages).encode()).hexdigest()[:12])
    if not root.exists():
        as_root = [] if os.geteuid() == 0 else ["sudo"]
        listing = ["apt-get", "indextargets", "--format", "deb $(REPO_URI) $(RELEASE) $(COMPONENT)"]
        sources = sorted(set(subprocess.check_output(listing, text=True).splitlines()))
        unfinished = root.with_suffix(".part")
        subprocess.run([*as_root, "rm", "-rf", "--one-file-system", unfinished], check=True)
        command = ["mmdebstrap", "--variant=essential", f"--include={','.join(packages)}"]
        command += ["bookworm", unfinished, *(source for source in sources if " bookworm" in source)]
        subprocess.run([*as_root, *command], check=True)
        unfinished.rename(root)
    return root
