"""Read a CUDA bundle's device code, and find every instruction that might multiply data."""

import io
import re
from concurrent.futures import ThreadPoolExecutor

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from tropc.backends.audit import Audit, FunctionAudit
from tropc.backends.binaries import symbols_of
from tropc.backends.cuda import sass
from tropc.backends.cuda.flow import audit_steps
from tropc.backends.cuda.ptx_steps import ptx_steps
from tropc.backends.cuda.sass_steps import sass_steps
from tropc.errors import TropcError

_IMAGE_SYMBOL = re.compile(r".+_image_((?:sm|compute)_\d+[a-z]?)")


def _audit_image(name: str, image: bytes) -> list[FunctionAudit]:
    if name.startswith("compute_"):
        kernels = ptx_steps(image.decode(errors="replace"))
    else:
        listings = sass.parse(sass.disassemble(image))
        kernels = {symbol: sass_steps(listing) for symbol, listing in listings.items()}
    by_number = sorted(kernels, key=lambda symbol: (len(symbol), symbol))
    return [audit_steps(f"{symbol}_{name}", kernels[symbol]) for symbol in by_number]


def audit_images(images: dict[str, bytes]) -> Audit:
    """Functions are named `<symbol>_<image>`, and each includes whatever it calls."""
    with ThreadPoolExecutor() as pool:
        audited = list(pool.map(_audit_image, images, images.values()))
    return Audit({function.name: function for functions in audited for function in functions})


def images_in(library: bytes) -> dict[str, bytes]:
    """The cubins and PTX that a bundle's shared library embeds, by names such as `sm_90` and `compute_90`."""
    images = {}
    try:
        elf = ELFFile(io.BytesIO(library))
        for symbol in symbols_of(elf, "STT_OBJECT"):
            if match := _IMAGE_SYMBOL.fullmatch(symbol.name):
                section = elf.get_section(symbol["st_shndx"])
                start = section["sh_offset"] + symbol["st_value"] - section["sh_addr"]
                images[match[1]] = library[start : start + symbol["st_size"]]
    except ELFError as error:
        raise TropcError(f"it is not a library that tropc wrote ({error})") from error
    if not images:
        raise TropcError("it holds no device code")
    return images
