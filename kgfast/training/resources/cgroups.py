"""The memory limits that Linux control groups, version 1 or 2, set for this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By file system type: the limit's file, the usage's file, and the key prefix in memory.stat.
_MEMORY_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}


def get_available_bytes(proc_directory: Path = Path("/proc/self")) -> int | None:
    """The least memory left under the limit of this process's cgroup or of any ancestor.

    Page cache counts as available, since the kernel reclaims it. None if no limit is readable.
    """
    available = []
    with suppress(OSError):  # not Linux
        for directory, file_system in _find_memory_cgroups(proc_directory):
            with suppress(OSError, ValueError):  # no memory controller, or the limit is "max"
                available.append(_read_available_bytes(directory, *_MEMORY_FILES[file_system]))
    return min(available, default=None)


def _find_memory_cgroups(proc_directory: Path) -> Iterator[tuple[Path, str]]:
    """Yields the directory and file system type of the process's cgroup and its visible
    ancestors."""
    cgroup_paths = {}
    for line in (proc_directory / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (proc_directory / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system, *_, options = file_system_fields.split(" ")
        has_memory_controller = file_system == "cgroup2" or "memory" in options.split(",")
        if not (has_memory_controller and file_system in cgroup_paths):
            continue
        # A container may mount a subtree of the hierarchy, which `mount_root` then names.
        mount_root, mount_point = mount_fields.split(" ")[3:5]
        if cgroup_paths[file_system].is_relative_to(mount_root):
            relative_path = cgroup_paths[file_system].relative_to(mount_root)
            for ancestor in (relative_path, *relative_path.parents):
                yield mount_point / ancestor, file_system


def _read_available_bytes(directory: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
    lines = (directory / "memory.stat").read_text().splitlines()
    counters = {key: int(value) for key, value in map(str.split, lines)}
    # Version 1 reports the limits of ancestors that are not mounted, too.
    limit = min(limit, counters.get("hierarchical_memory_limit", limit))
    page_cache = sum(counters.get(f"{prefix}{key}", 0) for key in ("active_file", "inactive_file"))
    return max(0, limit - usage + page_cache)
