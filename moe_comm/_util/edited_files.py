"""Reading the files that people edit: placements, link profiles and models' configs.

chardet and hjson are imported on first use, so that a job that reads no such file runs without them.
"""

import re
import sys
from typing import Any

from .files import FilePath, read_bytes
from .json_files import without_conflicts

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]
#: The most bytes that such a file may have. A placement of 200 layers of 1,024 experts takes 1 MiB, or 3 with indents.
MAX_BYTES = 8 * 2**20
#: The most characters in a value without quotes, for which hjson takes quadratic time.
_MAX_UNQUOTED = 1000
_FURTHER_KEY = re.compile(r"""["']\s*:|,\s*\w+\s*:""")


def read_edited_text(path: FilePath, max_bytes: int = MAX_BYTES) -> str:
    """Returns a file's text, in whichever encoding an editor saved it."""
    import chardet

    content = read_bytes(path, max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"{path} is larger than {max_bytes // 2**20} MiB, which is the limit for such a file")
    encoding = chardet.detect(content, max_bytes=sys.maxsize, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or cp1252")
    return content.decode(encoding, "replace")


def read_edited_json(path: FilePath) -> Any:
    """Returns the value in a JSON file, which may have comments and trailing commas."""
    text = read_edited_text(path)
    try:
        return _linear_decoder().decode(text)
    except IndexError:  # Hjson looks for the end beyond the text.
        raise ValueError(f"{path} is truncated, or has a comment or a string that does not end") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _linear_decoder() -> Any:
    """Returns hjson's decoder, with bounds on the two scans that go over the same characters again and again."""
    from hjson import decoder

    def unquoted(context: object, text: str, start: int) -> tuple[object, int]:
        if text[start] in decoder.PUNCTUATOR:  # This is an error, whose line is counted from the start of the text.
            return decoder.scantfnns(context, text, start)
        value, length = decoder.scantfnns(context, text[start : start + _MAX_UNQUOTED + 1], 0)
        if length > _MAX_UNQUOTED:
            raise decoder.HjsonDecodeError(f"a value without quotes has over {_MAX_UNQUOTED} characters", text, start)
        if isinstance(value, str) and _FURTHER_KEY.search(value):
            message = "a value without quotes takes the rest of its line, with the next key: put it in quotes"
            raise decoder.HjsonDecodeError(message, text, start)
        return value, start + length

    def in_triple_quotes(text: str, start: int) -> tuple[str, int]:
        if text.rfind("\n", max(start - _MAX_UNQUOTED, 0), start) < 0:  # Hjson goes back to the start of the line.
            raise decoder.HjsonDecodeError("a string in triple quotes must begin on a line of its own", text, start)
        return decoder.mlscanstring(text, start)

    parser = decoder.HjsonDecoder(object_pairs_hook=without_conflicts)
    parser.parse_tfnns, parser.parse_mlstring = unquoted, in_triple_quotes
    parser.scan_once, parser.scan_object_once = decoder.make_scanner(parser)
    return parser
