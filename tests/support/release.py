"""Release 0.1.0, from the git history: its files, and its Debian package."""

import re
import shutil
import subprocess

from tests.support import images, need

COMMIT = "11b0ed0"


def export(folder):
    """Write the release's files into `folder`."""
    done = subprocess.run(["git", "archive", COMMIT], cwd=images.CHECKOUT, capture_output=True)
    need(done.returncode == 0, f"this checkout lacks commit {COMMIT}; run git fetch --unshallow")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=done.stdout, check=True)
    return folder


def package():
    """Built once for this machine."""

    def build(folder):
        source = export(folder / "source")
        subprocess.run([source / "packaging/build-deb", folder], check=True)
        shutil.rmtree(source)

    return images.cached("release", "deb", COMMIT, build) / "ngnd_0.1.0_all.deb"


def examples(page, language):
    """The code blocks of a Markdown file that are in `language`, which may be empty."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for marked_as, code in blocks if marked_as == language]
