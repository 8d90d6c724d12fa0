"""Documents of lines of tagged words, from Python's own source or from a JSON Lines file."""

import keyword
import sys
import sysconfig
import tokenize
from pathlib import Path

import pyarrow as pa
import pyarrow.json


def load_documents(path=None):
    """Each document is ``{"words": [[str]], "tags": [[str]]}``."""
    return read_json_lines(Path(path)) if path else read_standard_library()


def read_standard_library(files=120, lines=60):
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:files]
    return [tokenize_file(path, lines) for path in paths]


def tokenize_file(path, lines):
    by_line = {}
    with tokenize.open(path) as file:
        for token in tokenize.generate_tokens(file.readline):
            if len(by_line) > lines:
                break
            if token.string.strip():
                tag = (
                    "KEYWORD" if keyword.iskeyword(token.string) else tokenize.tok_name[token.type]
                )
                by_line.setdefault(token.start[0], []).append((token.string, tag))
    return {
        "words": [[word for word, _ in line] for line in by_line.values()],
        "tags": [[tag for _, tag in line] for line in by_line.values()],
    }


def read_json_lines(path):
    lines_of_text = pa.list_(pa.list_(pa.string()))
    try:
        documents = pyarrow.json.read_json(
            path,
            pyarrow.json.ReadOptions(block_size=min(path.stat().st_size + 1, 1 << 30)),
            pyarrow.json.ParseOptions(
                pa.schema({"words": lines_of_text, "tags": lines_of_text}),
                unexpected_field_behavior="ignore",
            ),
        ).to_pylist()
    except (OSError, pa.ArrowInvalid) as error:
        sys.exit(f"Cannot read {path} as UTF-8 JSON Lines: {error}")
    for number, document in enumerate(documents, 1):
        words, tags = (shape_of(document[key]) for key in ("words", "tags"))
        if words is None or words != tags:
            sys.exit(
                f'{path}, document {number}: expected "words", a list of lists of strings, and '
                '"tags", with a string for each word.'
            )
    if not any(any(document["words"]) for document in documents):
        sys.exit(f"{path} has no words.")
    return documents


def shape_of(lines):
    complete = lines is not None and all(line is not None and None not in line for line in lines)
    return [len(line) for line in lines] if complete else None


def number_values(documents, key):
    """A number, from 0, for each distinct word or tag."""
    values = {value for document in documents for line in document[key] for value in line}
    return {value: number for number, value in enumerate(sorted(values))}
