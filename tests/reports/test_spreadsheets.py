import csv
import io

import pytest

from ecpo_ray.errors import InputError
from ecpo_ray.reports.spreadsheets import read_sheet, sheet_bytes

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\t=1", "\r=1", 'a;"=1', "a,=1", "a\n=1"]


def cells(content, delimiter):
    text = io.StringIO(content.decode("utf-8-sig"), newline="")
    return [cell for row in csv.reader(text, delimiter=delimiter) for cell in row]


@pytest.mark.parametrize("written", ",;")
@pytest.mark.parametrize("expected", ",;\t")
def test_no_cell_is_a_formula_whichever_delimiter_a_spreadsheet_expects(written, expected):
    content = sheet_bytes([["id", text, text] for text in FORMULAS], written)
    assert not [cell for cell in cells(content, expected) if cell.strip()[:1] in tuple("=+-@")]
    if written == expected:
        assert [cell.replace("'", "") for cell in cells(content, written)[1::3]] == FORMULAS


def test_ordinary_text_is_kept_and_excel_can_hold_every_cell():
    plain = 'Zo\u00eb said "a-b, c = d"\nand left \U0001f600'
    content = sheet_bytes([[plain, "\0\ud800", "\U0001f600" * 20_000]])
    assert content.startswith(b"\xef\xbb\xbf")
    kept, unwritable, long = cells(content, ",")
    assert (kept, unwritable) == (plain, "\ufffd\ufffd")
    assert len(long.encode("utf-16-le")) // 2 < 32_767
    assert long.endswith("[cut here: too long]")


@pytest.mark.parametrize(
    "content",
    [
        b'item,text,answer\na,"x, y;\nz",yes\nb,,\n',
        b'\xef\xbb\xbfitem;text;answer\r\na;"x, y;\nz";yes\r\n;;\r\nb\r\n',
        b'sep=;\nAudit, June;;\n\n"Item";"Text";" Answer "\ra ;"x, y;\nz"; yes ;;\rb;;\r',
        'answer\titem\ttext\r\nyes\ta\t"x, y;\nz"\r\n\tb\t\r\n'.encode("utf-16"),
        b'item,text,answer\na,"x, y;\nz",yes\n\xef\xbb\xbfitem,text,answer\nb,,',
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "sheet.csv").write_bytes(content)
    assert [row for _, row in read_sheet(tmp_path / "sheet.csv", "item")] == [
        {"item": "a", "text": "x, y;\nz", "answer": "yes"},
        {"item": "b", "text": "", "answer": ""},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header row has the column 'item'"),
        (b"PK\x03\x04\x14\x00", "this is a workbook; save the sheet as CSV"),
        (b"item,text\na,caf\xe9\n", "line 2: byte 0xe9 is not UTF-8"),
        (b"item,answer,Answer\n", "line 1, field answer: two columns"),
        (b'item,text\na,"one\ntwo"\nb,x,y\n', "line 4: this row has more cells"),
        (b'item,text\na,"cut\nshort', "line 2: the row that starts here is not CSV"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(tmp_path, content, message):
    (tmp_path / "sheet.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_sheet(tmp_path / "sheet.csv", "item"))
