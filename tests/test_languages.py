"""Language tags, variants as directions, and which way round the sides stand."""

import json

import pytest
from corpus_files import pairs_in, read, write_aligned, write_files

from raybench.corpora import detection, languages
from raybench.corpora.dataset import Pair
from raybench.errors import BadInput

TEXTS = {
    "en": ["The old ferry leaves the harbour every morning at seven.", "My sister would like to buy a new bicycle."],
    "de": ["Die alte Fähre verlässt den Hafen jeden Morgen um sieben.", "Meine Schwester möchte ein neues Fahrrad."],
    "es": ["El viejo barco sale del puerto cada mañana a las siete.", "Mi hermana quiere comprar una bicicleta nueva."],
    "pt": ["O velho barco sai do porto todas as manhãs às sete.", "A minha irmã quer comprar uma bicicleta nova."],
    "gl": ["O vello barco sae do porto cada mañá ás sete.", "A miña irmá quere mercar unha bicicleta nova."],
    "da": ["Den gamle færge forlader havnen hver morgen klokken syv.", "Min søster vil gerne købe en ny cykel."],
    "nb": ["Den gamle fergen forlater havnen hver morgen klokken sju.", "Søsteren min vil gjerne kjøpe en ny sykkel."],
    "sv": ["Den gamla färjan lämnar hamnen varje morgon klockan sju.", "Min syster vill gärna köpa en ny cykel."],
    "hr": ["Stari trajekt napušta luku svako jutro u sedam.", "Moja sestra želi kupiti novi bicikl."],
    "sr": ["Stari trajekt napušta luku svakog jutra u sedam.", "Moja sestra želi da kupi novi bicikl."],
    "id": ["Kapal tua itu meninggalkan pelabuhan setiap pagi pukul tujuh.", "Kakak saya ingin membeli sepeda baru."],
    "ms": ["Feri lama itu meninggalkan pelabuhan setiap pagi pukul tujuh.", "Kakak saya mahu membeli basikal baharu."],
    "cs": ["Starý trajekt opouští přístav každé ráno v sedm.", "Moje sestra si chce koupit nové kolo."],
    "sk": ["Starý trajekt opúšťa prístav každé ráno o siedmej.", "Moja sestra si chce kúpiť nový bicykel."],
    "gsw": ["Di alt Fähri gaht jede Morge am sibni us em Hafe.", "Mini Schwöschter wott es nöis Velo chaufe."],
}


def rows_of(source, target):
    return [
        (f"{n}. {one}", f"{n}. {other}")
        for n in range(8)
        for one, other in zip(TEXTS[source], TEXTS[target], strict=True)
    ]


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


ROWS = rows_of("en", "de")
PAIRS = [Pair(*row) for row in ROWS]
SWAPPED = [row[::-1] for row in ROWS]


@pytest.mark.parametrize(
    ("label", "code", "variant"),
    [
        ("en_US", "en", "US"),
        ("en_us", "en", "US"),
        ("sr-Latn-RS", "sr", "Latn-RS"),
        ("id-ID", "id", "ID"),
        ("nb_NO", "nb", "NO"),
        ("zho_Hant", "zh", "Hant"),
        ("es-419", "es", "419"),
        ("fil-PH", "fil", "PH"),
        ("English (en-US)", "en", "US"),
        ("Portuguese (Brazil)", "pt", "BR"),
        ("Chinese (Simplified)", "zh", "Hans"),
        ("German [de-CH]", "de", "CH"),
        ("Target (de-AT)", "de", "AT"),
        ("text_pt_br", "pt", "BR"),
    ],
)
def test_a_tag_names_its_language_and_finds_its_column(label, code, variant, tmp_path):
    assert (languages.of_field(label).code, languages.variant_of(languages.word_in(label))) == (code, variant)
    write_files(tmp_path, {"a.tsv": tsv([("id", "no", label, "fr"), ("1", "1", "b", "a"), ("2", "2", "", "c")])})
    assert pairs_in(tmp_path, source="fr", target=code) == [Pair("a", "b")]


@pytest.mark.parametrize(
    "name", ["src", "val", "text", "text_id", "doc_ID", "en_ID", "row_NO", "is_ok", "de_score", "en_de", "German (MT)"]
)
def test_an_ordinary_name_is_no_language(name):
    assert languages.of_field(name) is None


def test_languages_in_brackets_find_both_sides_together(tmp_path):
    write_files(tmp_path, {"a.tsv": tsv([("Nr.", "Übersetzung [de] ", "Originaltext (EN)"), ("1", "b", "a")])})
    assert pairs_in(tmp_path, source="en", target="de") == [Pair("a", "b")]
    assert read(tmp_path, source="en", target="de").t5_prefix == "translate English to German: "
    write_files(tmp_path, {"a.tsv": tsv([("Note (en)", "Note (de)", "source", "target"), ("x", "y", "a", "b")])})
    assert pairs_in(tmp_path, source="en", target="de") == [Pair("a", "b")]
    write_files(tmp_path, {"a.tsv": tsv([("en", "Kommentar (de)", "Übersetzung"), ("a", "x", "b")])})
    with pytest.raises(BadInput):
        pairs_in(tmp_path, source="en", target="de")


def test_a_language_takes_in_its_regions_but_not_two_scripts(tmp_path):
    regions = [("en-US", "en-GB", "de"), ("color", "", "Farbe"), ("", "lorry", "Laster"), ("tea", "tea", "Tee")]
    late = [{"en": "a", "de": "b"}] * 1000 + [{"en_GB": "lorry", "de-DE": "Laster"}]
    files = {"a.tsv": tsv(regions), "b.tsv": tsv([*regions, ("fall", "autumn", "Herbst")])}
    files |= {"c.jsonl": "\n".join(map(json.dumps, late)), "d.tsv": "en\tzh-Hans\tzh-Hant\ncar\t车\t\nhorse\t\t馬\n"}
    write_files(tmp_path, files)
    assert pairs_in(tmp_path / "a.tsv") == [Pair("color", "Farbe"), Pair("lorry", "Laster"), Pair("tea", "Tee")]
    assert read(tmp_path / "a.tsv", source="en-GB").left_out == {"its source is in another variant than en-GB": 1}
    assert pairs_in(tmp_path / "c.jsonl")[1000:] == [Pair("lorry", "Laster")]
    with pytest.raises(BadInput, match=r"line 5: which field is the source\? .* en-US, en-GB"):
        read(tmp_path / "b.tsv")
    with pytest.raises(BadInput, match="zh-Hans, zh-Hant"):
        read(tmp_path / "d.tsv", target="zh")


def test_two_variants_are_two_directions(tmp_path):
    write_files(tmp_path, {"a.tsv": "en\tde-DE\tde_CH\nbicycle\tFahrrad\tVelo\n"})
    corpus = read(tmp_path / "a.tsv", target="de-DE,de-CH")
    assert list(corpus.splits["train"]) == [
        Pair("translate English to German (DE): bicycle", "Fahrrad"),
        Pair("translate English to German (CH): bicycle", "Velo"),
    ]
    assert [(str(direction), direction.target) for direction in corpus.directions] == [
        ("en-de_DE", "de"),
        ("en-de_CH", "de"),
    ]
    assert read(tmp_path / "a.tsv", target="de-CH").t5_prefix == "translate English to German: "
    with pytest.raises(BadInput, match="asked for twice"):
        read(tmp_path / "a.tsv", target="de-CH,de_CH")


@pytest.mark.parametrize("name", ["deu-eng/deu.txt", "en-de/a.tsv", "a.de-en.tsv", "a.en-de.tsv", "a.tsv"])
@pytest.mark.parametrize("rows", [ROWS, SWAPPED])
def test_the_text_orders_the_columns_whatever_the_name(name, rows, tmp_path):
    write_files(tmp_path, {name: tsv(rows)})
    assert pairs_in(tmp_path / name) == PAIRS


def test_a_name_that_the_text_cannot_confirm_is_refused(tmp_path):
    write_files(tmp_path, {"deu-eng/deu.txt": "Hi.\tHi!\nStop!\tStopp!\n"})
    with pytest.raises(BadInput, match=r"data.columns: \[en, de\], or \[de, en\]"):
        read(tmp_path / "deu-eng")
    assert pairs_in(tmp_path / "deu-eng", columns="en,de")[0] == Pair("Hi.", "Hi!")


@pytest.mark.parametrize("name", ["deu-eng/deu.txt", "a.tsv"])
def test_short_strings_that_look_reversed_are_refused_even_if_the_name_agrees_with_the_spec(name, tmp_path):
    words = [("Wait.", "Warte."), ("Thanks!", "Danke schön!"), ("Why?", "Wieso?"), ("Look out!", "Vorsicht!")]
    write_files(tmp_path, {name: tsv(words)})
    with pytest.raises(BadInput, match=r"data\.columns"):
        read(tmp_path / name, source="de", target="en")
    assert pairs_in(tmp_path / name, source="de", target="en", columns="en,de")[0] == Pair("Warte.", "Wait.")
    assert not detection.leans_swapped(words, languages.identify("en"), languages.identify("de"))


def test_a_file_that_is_swapped_in_half_of_its_pairs_is_refused(tmp_path):
    rows = [(f"{part} {one}", f"{part} {other}") for part in "12" for one, other in ROWS]
    write_files(tmp_path, {"a.tsv": tsv([("en", "de"), *rows, *(row[::-1] for row in rows)])})
    with pytest.raises(BadInput, match="swapped in many of its pairs"):
        read(tmp_path)


def test_concatenated_tables_each_follow_their_own_header(tmp_path):
    rows = [("en", "de"), *ROWS[:5], ("de", "en"), *SWAPPED[5:9], ("en", "de"), *ROWS[9:]]
    assert pairs_in(write_files(tmp_path, {"a.tsv": tsv(rows)})) == PAIRS


def test_regions_that_differ_in_their_script_are_not_mixed(tmp_path):
    unit = '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="{}"><seg>{}</seg></tuv></tu>'
    memory = f"<tmx><body>{unit.format('car', 'zh-CN', '车')}{unit.format('horse', 'zh-TW', '馬')}</body></tmx>"
    files = {"a.tmx": memory, "a.tsv": "en\tzh-CN\tzh-TW\ncar\t车\t\nhorse\t\t馬\n"}
    for name in files:
        with pytest.raises(BadInput, match="zh-CN, zh-TW"):
            read(write_files(tmp_path, files) / name, target="zh")
        assert pairs_in(tmp_path / name, target="zh-Hant") == [Pair("horse", "馬")]


@pytest.mark.parametrize(
    "files",
    [
        {"test.tsv": tsv([("en", "de"), *SWAPPED])},
        {"test.jsonl": "\n".join(json.dumps({"source": one, "target": other}) for one, other in SWAPPED)},
        {"test.en": "\n".join(row[0] for row in SWAPPED), "test.de": "\n".join(row[1] for row in SWAPPED)},
    ],
)
def test_one_swapped_file_is_refused(files, tmp_path):
    write_aligned(tmp_path, "train", PAIRS)
    with pytest.raises(BadInput, match=r"the sides of test\S* are swapped"):
        read(write_files(tmp_path, files))


@pytest.mark.parametrize("group", ["es pt gl", "da nb sv", "hr sr", "id ms", "cs sk", "de gsw en"])
def test_close_languages_are_never_taken_for_swapped(group):
    for source in group.split():
        for target in group.split():
            sides = languages.identify(source), languages.identify(target)
            assert not detection.leans_swapped(rows_of(source, target), *sides), (source, target)
            assert detection.order_of(rows_of(source, target), *sides) in ("as asked", "unclear"), (source, target)


def test_short_strings_and_copies_say_nothing():
    sides = languages.identify("en"), languages.identify("de")
    assert detection.order_of([("Gift", "Geschenk"), ("Die", "Stanze"), ("Bad", "Mies")], *sides) == "unclear"
    assert detection.order_of([(text, text) for _, text in ROWS], *sides) == "unclear"
