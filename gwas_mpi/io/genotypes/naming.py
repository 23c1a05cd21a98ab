"""Which genotype files the names of `--geno` mean."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.store import NAME as STORE_NAME
from gwas_mpi.io.tables.chromosomes import natural_order

_SUFFIXES = (".bed", ".h5", ".pgen", ".bgen")
"""A prefix names the first of these that exists."""
_MAIN_FILES = {"pvar": [".pgen", ".bed"], "psam": [".pgen", ".bed"], "pgen.pgi": [".pgen"], "sample": [".bgen"]}
_CONVERT = "; convert it with `plink2 {} --make-pgen --out NEW`, and give --geno NEW"
_FROM_VCF = _CONVERT + ". For imputed dosages, add `dosage=DS` after the file's name"
_UNREAD = {
    ".bed.gz": "a .bed must not be compressed; gunzip it, with its .bim and .fam",
    **dict.fromkeys((".vcf", ".vcf.gz", ".vcf.bgz", ".vcf.zst"), "a VCF is not read" + _FROM_VCF.format("--vcf FILE")),
    ".bcf": "a BCF, or binary VCF, is not read" + _FROM_VCF.format("--bcf FILE"),
    ".ped": "a .ped is not read" + _CONVERT.format("--pedmap PREFIX"),
    ".tped": "a .tped is not read" + _CONVERT.format("--tfile PREFIX"),
    **dict.fromkeys((".gen", ".gen.gz"), "a .gen is not read" + _CONVERT.format("--data PREFIX ref-first")),
}
"""What to say of formats that users are likely to try."""


def genotype_paths(names: Sequence[str]) -> list[Path]:
    """Each file once, by whatever paths and links it is named."""
    paths: dict[tuple[int, int], Path] = {}
    for path in (path for name in names for path in _resolve(name)):
        status = path.stat()
        paths.setdefault((status.st_dev, status.st_ino), path)
    return list(paths.values())


def _resolve(name: str) -> list[Path]:
    """`name` is a file or its companion, a prefix, a glob, or a folder with a store."""
    stem = name
    suffixes: Sequence[str] = _SUFFIXES
    if companion := re.fullmatch(r"(.*)\.(bim|fam|pvar|psam|pgen\.pgi|sample)(\.zst|\.gz)?", name, re.DOTALL):
        stem = companion[1]
        suffixes = _MAIN_FILES.get(companion[2], _SUFFIXES)
    candidates = [name] if Path(name).suffix in _SUFFIXES else []
    candidates += [stem + suffix for suffix in suffixes]
    for candidate in candidates:
        if Path(candidate).is_file():
            return [Path(candidate)]
    for pattern in (name, *candidates):
        if found := [path for path in _matches(pattern) if path.suffix in _SUFFIXES]:
            # The same genotypes in two formats are read once, as for a prefix.
            preferred_last = sorted(found, key=lambda path: -_SUFFIXES.index(path.suffix))
            chosen = {path.with_suffix(""): path for path in preferred_last}
            return [path for path in found if chosen[path.with_suffix("")] == path]
    if (Path(name) / STORE_NAME).is_file():
        return [Path(name) / STORE_NAME]
    for suffix, advice in _UNREAD.items():
        for path in (*_matches(name), *_matches(stem + suffix)):
            if path.name.lower().endswith(suffix):
                raise GwasError(f"{path}: {advice}")
    raise GwasError(f"{name}: no genotype file found; give a file ending in {few(_SUFFIXES)}, or its prefix")


def _matches(pattern: str) -> list[Path]:
    """As a shell would give them, except that a folder or file that exists is taken as it is written."""
    found = [Path()]
    for part in Path(pattern).parts:
        found = [
            folder / match
            for folder in found
            for match in ([part] if (folder / part).exists() else glob.glob(part, root_dir=folder))  # noqa: PTH207
        ]
    return sorted(found, key=lambda path: natural_order(str(path)))
