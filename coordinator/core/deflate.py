"""Deflate and CRC-32 from ISA-L, which is several times as fast as zlib. Only this module imports isal."""

from functools import partial
from typing import cast

from isal import igzip_lib, isal_zlib

compress, decompress, crc32 = isal_zlib.compress, isal_zlib.decompress, isal_zlib.crc32  # As in zlib.
# For streams with no header, as inside a zip or gzip file.
raw_compressor = partial(isal_zlib.compressobj, wbits=-isal_zlib.MAX_WBITS)
raw_decompressor = partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_DEFLATE)
DeflateError = cast(type[Exception], isal_zlib.error)  # Its stub calls the class an instance.
