"""The bundle's name, which prefixes its files and its C symbols."""

import re
import unicodedata

from tropc.errors import TropcError

_MAX_LENGTH = 64
# The bundle's folder goes on an app's include and library paths, where these would hide the system's files.
_SYSTEM_NAMES = re.compile(
    "alloca|assert|c|complex|cpuid|ctype|dirent|dl|dlfcn|elf|endian|errno|error|fcntl|features|fenv|float|"
    "gcc|inttypes|jni|limits|link|locale|m|malloc|math|memory|poll|pthread|regex|rt|sched|search|setjmp|"
    "signal|std(align|arg|atomic|bool|def|int|io|lib)|strings?|syscall|threads|time|unistd|wchar|wctype|z|"
    # With _init, _run or _destroy after them, these name functions of the C library.
    "aio|cnd|getopt|io|mtx|res|sem|semaphore|svc|(posix|pthread)_.*|"
    # Every bundle has files and functions of this name.
    "(?i:tropc_pool)"
)
# What else an app would take a bundle's files or its Swift module for. Apple's and Windows' ignore case.
_APPLE_NAMES = f"(?i:{_SYSTEM_NAMES.pattern}|system|objc|darwin|dispatch|foundation|swift|uikit|appkit)"
_PLATFORM_NAMES = {
    "android": "aaudio|amidi|android|binder_ndk|camera2ndk|EGL|GLESv\\w+|icu|jnigraphics|log|mediandk|"
    "nativehelper|nativewindow|neuralnetworks|OpenMAXAL|OpenSLES|RS|sync|vulkan|webviewchromium_plat_support",
    "ios": _APPLE_NAMES,
    "macos": _APPLE_NAMES,
    "windows": f"(?i:{_SYSTEM_NAMES.pattern}|windows|intrin|process|conio|direct|kernel32|ntdll|msvcrt|"
    r"con|prn|aux|nul|(com|lpt)\d)",
}


def _usable(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"\W+", "_", letters).strip("_")[:_MAX_LENGTH]
    return (
        name
        if name[:1].isalpha() and not _SYSTEM_NAMES.fullmatch(name)
        else f"model_{name}".rstrip("_")[:_MAX_LENGTH]
    )


def bundle_name(requested: str | None, model_stem: str) -> str:
    if requested is not None and requested != _usable(str(requested)):
        raise TropcError(
            f"--name: {requested!r} cannot name C files and functions. Use letters, digits and underscores, "
            f"and no name that the C library uses: {_usable(str(requested))!r} would do."
        )
    return requested or _usable(model_stem)


def check_name_is_free(name: str, system: str) -> None:
    if re.fullmatch(_PLATFORM_NAMES.get(system, ""), name):
        raise TropcError(
            f"--name: {system} has a header, library or device of its own named {name}, "
            f"which an app would mistake the bundle for. 'model_{name}' would do."
        )
