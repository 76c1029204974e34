"""Makes PDFs for tests and benchmarks, and has a parser that crashes and hangs."""

import io
import os
import random
import signal
import threading
import zlib

from PIL import Image

from raybatch.inputs import parsers

_WORDS = (
    *("pump", "valve", "pressure", "filter", "motor", "seal", "hose", "tank", "switch", "cable", "must", "be"),
    *("checked", "cleaned", "replaced", "before", "after", "each", "the", "a", "of", "and", "with", "week"),
)
_IMAGE = b"q 500 0 0 700 50 50 cm BI /W 1 /H 1 /CS /G /BPC 8 ID \x80 EI Q"


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(_WORDS, k=generator.randint(7, 13))).capitalize() + "." for _ in range(count)]


def _stream(data):
    packed = zlib.compress(data)
    return b"<< /Length %d /Filter /FlateDecode >>\nstream\n%s\nendstream" % (len(packed), packed)


def pdf(*pages, catalog=b"", trailer=b""):
    """A PDF in which each page is a list of lines, or None for an image. It may have 128 characters beyond ASCII."""
    others = sorted({each for page in pages for line in page or () for each in line if not each.isascii()})
    codes = {ord(each): 128 + number for number, each in enumerate(others)}
    pairs = "".join(f"<{code:02X}> <{chr(each).encode('utf-16-be').hex()}>\n" for each, code in codes.items())
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalog,
        b"<< /Type /Pages /Count %d /Kids [%s] >>"
        % (len(pages), b" ".join(b"%d 0 R" % (5 + 2 * number) for number in range(len(pages)))),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica %s >>"
        % (b"/ToUnicode 4 0 R /FirstChar 32 /LastChar 255 /Widths [%s]" % (b"600 " * 224) if codes else b""),
        _stream(f"begincmap {len(codes)} beginbfchar\n{pairs}endbfchar endcmap".encode()),
    ]
    for page in pages:
        shown = (f"<{line.translate(codes).encode('latin-1').hex()}> '" for line in page or ())
        content = _IMAGE if page is None else f"BT /F1 10 Tf 14 TL 40 800 Td {' '.join(shown)} ET".encode()
        resources = b"/MediaBox [0 0 595 842] /Resources << /Font << /F1 3 0 R >> >>"
        objects.append(b"<< /Type /Page /Parent 2 0 R %s /Contents %d 0 R >>" % (resources, len(objects) + 2))
        objects.append(_stream(content))
    file = io.BytesIO()
    file.write(b"%PDF-1.4\n")
    table = b"0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % file.tell()
        file.write(b"%d 0 obj\n%s\nendobj\n" % (number, body))
    count = len(objects) + 1
    ending = b"xref\n0 %d\n%strailer\n<< /Size %d /Root 1 0 R %s >>\nstartxref\n%d\n%%%%EOF\n"
    return file.getvalue() + ending % (count, table, count, trailer, file.tell())


def encrypted_pdf():
    """A PDF whose password is not the empty one."""
    key = b"<%s>" % (b"ab" * 32)
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O %s /U %s >> /ID [<01> <01>]" % (key, key)
    return pdf(["secret"], trailer=lock)


def scanned_pdf():
    Image.new("L", (200, 280), 200).save(file := io.BytesIO(), "PDF")
    return file.getvalue()


def start_a_faulty_parser():
    """Stands in for parsers.start. The name of a document says what happens at it."""

    def parse(document):
        if "crash" in document.name:
            os.kill(os.getpid(), signal.SIGSEGV)
        if "hang" in document.name:
            threading.Event().wait()
        return parsers.parse(document)

    return parse
