"""A process's peak memory, on Linux."""

from pathlib import Path


def peak_megabytes() -> int:
    # Unlike `ru_maxrss`, this does not start from the parent's peak.
    kibibytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return round(int(kibibytes) * 1024 / 1e6)
