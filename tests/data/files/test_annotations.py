"""CoNLL files, as their tools write them."""

import pytest

from retention_trainer import InputError
from retention_trainer.data.sources import Source

SENTENCES = [{"tokens": ["Café", "#", "Zoë"], "tags": ["B-ORG", "O", "B-PER"]}, {"tokens": ["1"], "tags": ["O"]}]
CONLL = {
    "a.conll": "Café\tB-ORG\n#\tO\nZoë\tB-PER\n\n1\tO\n",
    "a.tsv": "\ufeffCafé\tB-ORG\r\n#\tO\r\nZoë\tB-PER\r\n\t\r\n\r\n1\tO",
    "train.txt": "-DOCSTART- -X- -X- O\n\nCafé NNP B-NP B-ORG\n# # O O\nZoë NNP B-NP B-PER\n\n1 CD B-NP O\n\n",
    "nested.tsv": "1\tCafé\tB-ORG\tB-LOC\n2\t#\tO\tO\n3\tZoë\tB-PER\tO\n\n1\t1\tO\tO\n",
    "header.conll": "word\ttag\nCafé\tB-ORG\n#\tO\nZoë\tB-PER\n\n1\tO\n",
    "a.iob2": "# sent_id = a-1\n# text = Take I-95\n1\tCafé\tB-ORG\t-\n2\t#\tO\t-\n3\tZoë\tB-PER\t-\n\n1\t1\tO\t-\n",
}


def records(path):
    return [record for _, _, record in Source(path, "rows").records()]


@pytest.mark.parametrize("name", CONLL)
def test_conll(tmp_path, name):
    (tmp_path / name).write_bytes(CONLL[name].encode())
    assert records(tmp_path / name) == SENTENCES


def test_prose_with_a_word_like_a_tag_is_prose(tmp_path):
    (tmp_path / "a.txt").write_text("Send an E-mail today.\n\nWe answer.\n")
    assert records(tmp_path / "a.txt") == [{"text": "Send an E-mail today."}, {"text": "We answer."}]


def test_a_line_with_no_tag_is_named(tmp_path):
    (tmp_path / "a.conll").write_text("a\tO\n\nb\tO\nc\n")
    with pytest.raises(InputError, match="line 4: 1 columns"):
        records(tmp_path / "a.conll")
