"""Who may read and write a file, and how a new file takes that over from an earlier one."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

_ACL = "system.posix_acl_access"  # The extended attribute in which Linux keeps an access list.


class Permissions(NamedTuple):
    """The permissions for a new file.

    Attributes:
        mode: Its mode. Without a ``user``, the user's umask narrows this as usual.
        user: The id of its owner.
        group: The id of its group.
        acl: Its access control list, if it has one.
    """

    mode: int = 0o666
    user: int | None = None
    group: int = -1
    acl: bytes | None = None

    @classmethod
    def of(cls, *paths: Path) -> Self | None:
        """Return the first existing file's permissions, less any that the others do not give."""
        files = []
        for path in paths:
            with suppress(FileNotFoundError):
                status = path.stat()
                mode = stat.S_IMODE(status.st_mode)
                files.append(cls(mode, status.st_uid, status.st_gid, _acl(path)))
        if not files:
            return None
        first, mode = files[0], files[0].mode
        for other in files[1:]:
            is_alike = (other.group, other.acl) == (first.group, first.acl)
            mode &= other.mode if is_alike else _without_group(other.mode)
        if mode != first.mode and first.acl:  # The list would give the rights back.
            return first._replace(mode=_without_group(mode), acl=None)
        return first._replace(mode=mode)

    def for_copy(self) -> "Permissions":
        """Return the permissions of a copy in another place, which belongs to whoever makes it."""
        mode = _without_group(self.mode) if self.acl else self.mode
        return Permissions(mode & 0o666 | 0o600)

    def create(self, path: Path) -> int:
        """Create a file that is private until ``apply`` is called, and return its descriptor."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        return os.open(path, flags, self.mode if self.user is None else 0o600)

    def apply(self, descriptor: int) -> None:
        """Give these permissions to a file from ``create``, as far as the user is allowed to."""
        if self.user is None or sys.platform == "win32":
            return
        for ids in ((-1, self.group), (self.user, -1)):
            with suppress(OSError):  # Only a member can set the group, and only root the user.
                os.fchown(descriptor, *ids)
        has_group = os.fstat(descriptor).st_gid == self.group
        if sys.platform == "linux":
            with suppress(OSError):  # The file may have inherited a list from its folder.
                os.removexattr(descriptor, _ACL)
            if self.acl and has_group:
                os.setxattr(descriptor, _ACL, self.acl)
        with suppress(OSError):  # Some file systems have no modes.
            os.fchmod(descriptor, self.mode if has_group else _without_group(self.mode))


def _without_group(mode: int) -> int:
    """Leave the group and all others only the rights that both have."""
    common = mode & mode >> 3 & 0o7
    return mode & ~0o77 | common << 3 | common


def _acl(path: Path) -> bytes | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, _ACL)
    return None
