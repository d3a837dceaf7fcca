"""All that opens the files and pickles of earlier format versions. docs/file-format.md lists the versions.

models.py          brings an encoded model, or an estimator's pickled attributes, up to today's form
encoders.py        does the same for a table's encoder
version1_cells.py  reads cells by the rules that a table model of version 1 was fitted under
modules.py         lets a pickle find a class whose module has moved
"""

FORMAT_VERSION = 3


def check_version(version: object, what: str) -> int:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{what} has the format version {version!r}, which no gpunn writes.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} was saved by a newer gpunn, in format version {version}; "
            f"this one reads up to {FORMAT_VERSION}. Upgrade gpunn."
        )
    return version
