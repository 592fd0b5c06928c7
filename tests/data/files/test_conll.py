"""Taggers' files, in the layouts that corpora and annotation tools use."""

from pathlib import Path

import pytest

from retention_trainer import InputError
from retention_trainer.data.files.conll import looks_like_conll, read_conll
from retention_trainer.data.files.decoding import open_text

WORDS = [["Café", "#", "Zoë", "a/b"], ["#tag", "1"]]
TAGS = [["B-ORG", "O", "B-PER", "O"], ["B-ORG", "O"]]
POS = [["PROPN", "SYM", "PROPN", "NOUN"], ["NOUN", "NUM"]]
CONLLU = "{n}\t{word}\t_\t{pos}\t_\t_\t0\tdep\t_\t"


def written(line, before="", each="", between="\n", end="\n\n"):
    sentences = (
        between.join(line.format(n=n, word=w, tag=t, pos=p) for n, (w, t, p) in enumerate(zip(*own, strict=True), 1))
        for own in zip(WORDS, TAGS, POS, strict=True)
    )
    return before + "".join(each + sentence + end for sentence in sentences)


def read(tmp_path: Path, text):
    (path := tmp_path / "a.txt").write_text(text, encoding="utf-8")
    with open_text(path) as file:
        return looks_like_conll(file, path), [record for _, record in read_conll(file, path)]


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        (written("{tag}\t{word}"), TAGS),
        (written("{tag} {pos} {word}"), TAGS),
        (written("{pos}\t{word}"), POS),
        (written('"{word}"\t"{tag}"'), TAGS),
        (written("{n}\t{word}\t{tag}").replace("3\t", "n/a\t"), TAGS),
        (written("{word}\t{pos}", each="# sent_id = 1\n"), POS),
        (written("{word}  {pos}  B-NP  {tag}", "-DOCSTART- -X- -X- O\n\n"), TAGS),
        (written("{word} -X- _ {tag}", "-DOCSTART- -X- O\n"), TAGS),
        (written("{word} _ _ {tag}", each="# id 5a1\tdomain=en\n"), TAGS),
        (written("{word}\t{tag}\t\t", each="# a comment\twith a tab\n"), TAGS),
        (written("{tag}\t{pos}\t{word}", "NER\tPOS\tToken\n"), TAGS),
        (written("{n}\t{word}\t{tag}\tO", each="#\tpage 3\t[2020-01-01]\n"), TAGS),
        (written("{n}\t{word}\t{tag}\t-\tanna", each="# text = a\tb\n"), TAGS),
        (written("{pos}\t{tag}\t{word}", "# global.columns = UPOS NE FORM\n"), TAGS),
        (written(CONLLU + "_", each="# newpar\n1-2\tdu" + "\t_" * 8 + "\n0.1\tis" + "\t_" * 8 + "\n"), POS),
        (written(CONLLU + "SpaceAfter=No|name={tag}"), TAGS),
        (written(CONLLU + "NE={tag}|SpaceAfter=No").replace("NE=O|", ""), TAGS),
        (written("{word}|{tag}", "# A comment.\n", between=" ", end="\n"), TAGS),
        (written("{word}|{pos}|{tag}", between=" ", end="\n"), TAGS),
        (written("{word}/{pos}", between="\t"), POS),
        (written("{word},{tag}"), TAGS),
        (written('"{word}";"{tag}"', "Export of May;\nword;tag\n", end="\n;\n"), TAGS),
        (written("{word} {tag}", "My tagged words\n\n"), TAGS),
        (written("pt-br:{word}\t{tag}"), TAGS),
        ("Sentence #,Word,Tag\ns 1,Café,B-ORG\n,#,O\n,Zoë,B-PER\n,a/b,O\ns 2,#tag,B-ORG\n,1,O\n", TAGS),
        ("sent_id,words,labels\n0,Café,B-ORG\n0,#,O\n\n0,Zoë,B-PER\n0,a/b,O\n1,#tag,B-ORG\n1,1,O", TAGS),
        ("Café\tshop\n#\tO\nZoë\tO\na/b\tO\n\n#tag\tshop\n1\tO\n", [["shop", *"OOO"], ["shop", "O"]]),
        ("Café NNP\n# NN\nZoë NNP\na/b CC\n\n#tag NN\n1 CD\n", [["NNP", "NN", "NNP", "CC"], ["NN", "CD"]]),
    ],
)
def test_layouts(tmp_path, text, tags):
    is_recognised, records = read(tmp_path, text)
    assert [(one["tokens"], one["tags"]) for one in records] == list(zip(WORDS, tags, strict=True))
    assert is_recognised


@pytest.mark.parametrize(
    "text",
    [
        "TCP/IP\nand/or\n",
        "text\tlabel\ngood\tpos\n\nbad\tneg\n",
        "Plan B-52\n\nPlan two\n",
        "the cat sat .\n\na dog ran .\n",
        "text,label\n\n" + "hello,O\n\n" * 20,
        "address,state\n\n" + "1 Main Street,MD\n\n2 Oak Road,IN\n\n" * 10,
    ],
)
def test_other_files_are_not_taken_for_tagged_ones(tmp_path, text):
    assert not read(tmp_path, text)[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a|O b|O\n" * 9 + "c|O d\n", 'line 10: "d" has no tag'), ("c\n" + "a\tO\n\n" * 9, "line 1: 1 columns")],
)
def test_a_word_with_no_tag_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_a_few_broken_lines_do_not_make_a_file_prose(tmp_path):
    (path := tmp_path / "a.txt").write_text("```\nAnn,B-PER\nran,O\n\nIt,O\nfell,O\n```\n")
    with open_text(path) as file:
        assert looks_like_conll(file, path)
