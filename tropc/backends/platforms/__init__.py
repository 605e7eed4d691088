"""What a bundle holds on each operating system, and how it is linked. Each is one module."""

from typing import Protocol

from tropc.backends.platforms import android, apple, bare_metal, linux, web, windows
from tropc.backends.platforms.linking import Linking
from tropc.backends.targets import Target


class Platform(Protocol):
    def libraries(self, name: str, target: Target) -> list[str]:
        """The linked files that the audit reads. The runtime loads the first."""

    def files(self, name: str, target: Target) -> list[str]:
        """Everything that the bundle holds beside its manifest, as paths within it."""

    def link(self, job: Linking) -> None:
        """Leave `files` in `job.folder`, where the header, the example and its build file already are."""


PLATFORMS: dict[str, Platform] = {
    "linux": linux,
    "bare-metal": bare_metal,
    "android": android,
    "ios": apple,
    "macos": apple,
    "windows": windows,
    "web": web,
}
