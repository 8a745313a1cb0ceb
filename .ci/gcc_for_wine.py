"""A gcc.exe for Wine that forwards each call to Debian's MinGW. It polls, as Wine cannot wait for a Linux process."""

import _winapi
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = 'x86_64-w64-mingw32-gcc "$@" >"$0/output" 2>&1; echo $? >"$0/partial"; mv "$0/partial" "$0/status"'


def main():
    with tempfile.TemporaryDirectory() as directory:
        arguments = [re.sub(r"(?i)z:(?=/)", "", text.replace("\\", "/")) for text in (directory, *sys.argv[1:])]
        command = subprocess.list2cmdline(["Z:/bin/sh", "-c", SCRIPT, *arguments])
        _winapi.CreateProcess(None, command, None, None, False, 0, None, None, subprocess.STARTUPINFO())
        for _ in range(36_000):
            if (status := Path(directory, "status")).exists():
                sys.stdout.write(Path(directory, "output").read_text("utf-8"))
                return int(status.read_text())
            time.sleep(0.05)
    return "The compiler timed out after 30 minutes."
