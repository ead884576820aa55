"""Which NVIDIA libraries a wheel's shared objects link, and which symbols they take from each."""

import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torchleak.support.errors import Unavailable

# libnvfuser_codegen is torch's own.
_NVIDIA_LIBRARY = re.compile(r"lib(?!nvfuser)((?:cu|nv|nccl)[A-Za-z]*)[\w.-]*", re.ASCII)
_IDENTIFIER = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
# A library's symbols begin with its name, but for these.
_SYMBOL_PREFIXES = {"cuda": "cu[A-Z]", "cudart": "(__)?cuda[A-Z]", "nvToolsExt": "nvtx"}

_SYMBOL = struct.Struct("<I2xH16x")  # Elf64_Sym, keeping st_name and st_shndx
_UNDEFINED = 0
_SECTION = struct.Struct("<II16xQQ")  # Elf64_Shdr, keeping sh_name, sh_type, sh_offset, sh_size
_LINKING_SECTIONS = {6, 11, 0x6FFFFFFE, 0x6FFFFFFF}  # DYNAMIC, DYNSYM, GNU_verneed, GNU_versym


class SectionHeader(NamedTuple):
    name: str
    kind: int
    start: int
    size: int


@dataclass
class LibraryImport:
    """What is wanted from one library."""

    symbols: dict[str, str | None] = field(default_factory=dict)
    """Each symbol, with the version that its callers ask for."""
    search_paths: list[list[Path]] = field(default_factory=list)
    """For each caller, the folders that the loader will try, in order."""


def nvidia_imports(shared_objects: Iterable[Path]) -> dict[str, LibraryImport]:
    """The imports of `shared_objects` from NVIDIA's libraries, by soname."""
    # Slow to import, and not needed once the libraries are built.
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    imports: dict[str, LibraryImport] = {}
    unversioned: set[str] = set()
    for path in shared_objects:
        try:
            with path.open("rb") as stream:
                unversioned.update(_read_imports(ELFFile(stream), path.parent, imports))
        except (OSError, ELFError, struct.error, ValueError) as error:
            raise Unavailable(f"cannot read {path} ({error}); install it again") from error

    # Nothing says which library holds a symbol without a version: each likely one gets it.
    for soname, wanted in imports.items():
        for symbol in sorted(filter(_symbol_prefix(soname).match, unversioned)):
            wanted.symbols.setdefault(symbol, None)
    return imports


def shared_objects_in(folder: Path) -> list[Path]:
    """The shared objects directly in `folder`, apart from copies of NVIDIA's own."""
    return sorted(path for path in folder.glob("*.so") if not _NVIDIA_LIBRARY.fullmatch(path.name))


def library_name(soname: str) -> str:
    """`cudart` for libcudart.so.13, and for a bundled libcudart-e409450e.so.11.0."""
    match = _NVIDIA_LIBRARY.fullmatch(soname)
    return match.group(1) if match else soname


def _symbol_prefix(soname: str) -> re.Pattern[str]:
    name = library_name(soname)
    return re.compile(_SYMBOL_PREFIXES.get(name, f"(?i:{name})"))


def _read_imports(elf: Any, origin: Path, imports: dict[str, LibraryImport]) -> Iterator[str]:
    """Add one file's libraries and versioned symbols to `imports`; yield its other C symbols."""
    sections = _linking_sections(elf)
    tags = list(sections["SHT_DYNAMIC"].iter_tags()) if "SHT_DYNAMIC" in sections else []
    needed = [tag.needed for tag in tags if tag.entry.d_tag == "DT_NEEDED"]
    needed = [soname for soname in needed if _NVIDIA_LIBRARY.fullmatch(soname)]
    search_path = [
        Path(folder.replace("$ORIGIN", str(origin))).resolve()
        for tag in tags
        for folder in (getattr(tag, "rpath", "") or getattr(tag, "runpath", "")).split(":")
        if folder.startswith("$ORIGIN")
    ]
    for soname in needed:
        imports.setdefault(soname, LibraryImport()).search_paths.append(search_path)
    if not tags:
        return

    versions: dict[int, tuple[str, str]] = {}
    if "SHT_GNU_verneed" in sections:
        for library, wanted in sections["SHT_GNU_verneed"].iter_versions():
            versions.update({each["vna_other"]: (library.name, each.name) for each in wanted})

    for symbol, version_index in _undefined_symbols(sections):
        if version_index not in versions:
            yield symbol
            continue
        soname, version = versions[version_index]
        if soname in needed and _IDENTIFIER.fullmatch(version):
            imports[soname].symbols[symbol] = version


def section_headers(elf: Any) -> Iterator[SectionHeader]:
    # Not iter_sections(): it parses the hash tables too, which takes longer than all the rest.
    names = elf.get_section(elf.get_shstrndx())
    for index in range(elf.num_sections()):
        elf.stream.seek(elf["e_shoff"] + index * elf["e_shentsize"])
        name, kind, start, size = _SECTION.unpack(elf.stream.read(_SECTION.size))
        yield SectionHeader(names.get_string(name), kind, start, size)


def _linking_sections(elf: Any) -> dict[str, Any]:
    headers = enumerate(section_headers(elf))
    sections = [elf.get_section(n) for n, header in headers if header.kind in _LINKING_SECTIONS]
    return {section["sh_type"]: section for section in sections}


def _undefined_symbols(sections: dict[str, Any]) -> Iterator[tuple[str, int]]:
    # Unpacked in bulk: torch has some 100,000 symbols, and pyelftools parses them one by one.
    table = sections["SHT_DYNSYM"]
    names = table.stringtable.data()
    versym = sections.get("SHT_GNU_versym")
    version_indices = memoryview(versym.data()).cast("H") if versym else None
    for index, (start, section) in enumerate(_SYMBOL.iter_unpack(table.data())):
        if section == _UNDEFINED and not names.startswith(b"_ZN", start):
            name = names[start : names.index(0, start)].decode("ascii", "replace")
            if _IDENTIFIER.fullmatch(name):
                yield name, version_indices[index] if version_indices else 0
