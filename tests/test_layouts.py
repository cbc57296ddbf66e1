"""Translation memories, localization files and the layouts of test sets give their pairs, and count what they drop."""

import gettext
import io
from collections import Counter
from xml.sax.saxutils import escape

import polib
import pytest
from corpus_files import pairs_in, read, sizes, write_files
from hypothesis import given
from hypothesis import strategies as st

from raybench.corpora.dataset import Pair
from raybench.corpora.formats.inline_codes import FORMATTING_REMOVED, PLACEHOLDER_REMOVED
from raybench.errors import BadInput

SLEEPS, BARKS = Pair("The owl sleeps.", "Die Eule schläft."), Pair("The dog barks.", "Der Hund bellt.")
EN, DE = "The owl sleeps.\nThe dog barks.\n", "Die Eule schläft.\nDer Hund bellt.\n"
OTHER_DE = "Der Kauz ruht.\nDer Köter kläfft.\n"
WITH_TWO_REFERENCES = [SLEEPS._replace(others=("Der Kauz ruht.",)), BARKS._replace(others=("Der Köter kläfft.",))]


def counted(path, kind, **keys):
    parts = [part for own in read(path, **keys).readings.values() for part in own]
    return sum((Counter(part.store.facts[kind]) for part in parts), Counter())


def tmx(*units):
    """Each unit is a dict of texts by their languages."""
    variants = ("".join(f'<tuv xml:lang="{tag}"><seg>{unit[tag]}</seg></tuv>' for tag in unit) for unit in units)
    return f'<tmx><header srclang="en"/><body>{"".join(f"<tu>{own}</tu>" for own in variants)}</body></tmx>'


def xliff(body, languages='source-language="en-US" target-language="de-DE"'):
    namespace = "urn:oasis:names:tc:xliff:document:1.2"
    return f'<xliff xmlns="{namespace}" version="1.2"><file {languages}><body>{body}</body></file></xliff>'


def trans_units(*pairs):
    return "".join(f"<trans-unit><source>{pair[0]}</source><target>{pair[1]}</target></trans-unit>" for pair in pairs)


def po(language, *pairs, header="", more=""):
    entries = "".join(f'msgid "{pair[0]}"\nmsgstr "{pair[1]}"\n\n' for pair in pairs)
    return f'msgid ""\nmsgstr "Language: {language}\\n{header}"\n\n{entries}{more}'


@pytest.mark.parametrize(
    ("segment", "text", "change"),
    [
        ("Stop<ph>&lt;br/></ph>wait", "Stop wait", FORMATTING_REMOVED),
        ("Stop<ut>\\par </ut>wait", "Stop wait", FORMATTING_REMOVED),
        ('Stop<ph type="lb"/>wait', "Stop wait", FORMATTING_REMOVED),
        ("ten<ph>&amp;nbsp;</ph>owls", "ten owls", FORMATTING_REMOVED),
        ("owls<ept>&lt;/li></ept><bpt>&lt;li></bpt>dogs", "owls dogs", FORMATTING_REMOVED),
        ("<bpt>&lt;b></bpt>O<ept>&lt;/b></ept>wl", "Owl", FORMATTING_REMOVED),
        ("<bpt>{\\b </bpt>O<ept>}</ept>wl", "Owl", FORMATTING_REMOVED),
        ("e<bpt>&lt;i></bpt>Book<ept>&lt;/i></ept>", "eBook", FORMATTING_REMOVED),
        ("Wait.<bpt/>Then go <ept/> home", "Wait. Then go home", FORMATTING_REMOVED),
        ("Feed <ph>%1$s</ph> owls", "Feed %1$s owls", None),
        ("Q<ph>&amp;amp;</ph>A", "Q&A", None),
        ('Feed<ph x="1"/>owls', "Feed owls", PLACEHOLDER_REMOVED),
        ('Press <ph>&lt;img alt="<sub>key</sub>"></ph> now', "Press now", PLACEHOLDER_REMOVED),
    ],
)
def test_an_inline_code_glues_no_words_and_is_counted_if_it_goes(segment, text, change, tmp_path):
    write_files(tmp_path, {"a.tmx": tmx({"en": segment, "de": "Eule"})})
    assert pairs_in(tmp_path) == [Pair(text, "Eule")]
    assert counted(tmp_path, "changed") == ({change: 1} if change else {})


def test_a_language_takes_in_its_regions_wherever_they_first_appear(tmp_path):
    early = [{"en-US": f"Owl {n}", "DE-de": f"Eule {n}"} for n in range(1100)]
    late = [{"de_AT": "Hund", "EN": "Dog"}, {"en-GB": "Cat", "fr": "Chat"}, {"en": "Fox", "de": " "}]
    write_files(tmp_path, {"a.tmx": tmx(*early, *late)})
    assert pairs_in(tmp_path)[1099:] == [Pair("Owl 1099", "Eule 1099"), Pair("Dog", "Hund")]
    assert counted(tmp_path, "left_out") == {"its unit has no text in de": 1, "one side is empty": 1}
    assert pairs_in(tmp_path, target="de-AT") == [Pair("Dog", "Hund")]


def test_two_regions_in_one_unit(tmp_path):
    unit = {"en": "Gray street", "en-GB": "Grey street", "de-DE": "Graue Straße", "de-CH": "Graue Strasse"}
    write_files(tmp_path, {"a.tmx": tmx(unit)})
    assert pairs_in(tmp_path) == [Pair("Gray street", "Graue Straße", ("Graue Strasse",))]
    assert counted(tmp_path, "left_out").total() == 1
    assert [pair.target for pair in pairs_in(tmp_path, target=["de-DE", "de-CH"])] == ["Graue Straße", "Graue Strasse"]
    assert pairs_in(tmp_path, target="en-GB") == [Pair("Gray street", "Grey street")]


def test_xliff_1_2(tmp_path):
    sentences = '<mrk mtype="seg" mid="1">{}</mrk> <g id="1"><mrk mtype="seg" mid="2">{}</mrk></g>'
    body = f"""
        <trans-unit><source>Both.</source><seg-source>{sentences.format(SLEEPS.source, BARKS.source)}</seg-source>
            <target>{sentences.format(SLEEPS.target, BARKS.target)}</target></trans-unit>
        <group><trans-unit><source>Hello <x id="N" equiv-text="{{name}}"/><x ctype="lb"/>again</source>
            <target>Hallo <x id="N" equiv-text="{{name}}"/></target></trans-unit></group>
        <trans-unit><source>Cat</source><alt-trans><target>Kater</target></alt-trans></trans-unit>
        <trans-unit><source>Fox</source><target state="needs-translation">Fox</target></trans-unit>
        <group translate="no">{trans_units(("ACME", "ACME"))}</group>"""
    write_files(tmp_path, {"a.docx.sdlxliff": xliff(body)})
    assert pairs_in(tmp_path) == [SLEEPS, BARKS, Pair("Hello {name} again", "Hallo {name}")]
    assert counted(tmp_path, "left_out") == {
        "it is not translated yet": 1,
        "its state is needs-translation": 1,
        "it is marked as not to be translated": 1,
    }


def test_xliff_2_goes_either_way(tmp_path):
    document = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="de" trgLang="en"><file>
        <unit><originalData><data id="n">%d</data></originalData>
            <segment><source><ph dataRef="n"/> Eulen</source><target><ph dataRef="n"/> owls</target></segment>
            <ignorable><source> </source></ignorable>
            <segment><source>Ein <pc>Hund</pc></source><target>A<ph subType="xlf:lb"/>dog</target></segment>
            <segment state="initial"><source>Fuchs</source><target>Fuchs</target></segment>
        </unit></file></xliff>"""
    write_files(tmp_path, {"a.xliff": document})
    assert pairs_in(tmp_path) == [Pair("%d owls", "%d Eulen"), Pair("A dog", "Ein Hund")]
    assert pairs_in(tmp_path, source=None, target=None)[1] == Pair("Ein Hund", "A dog")


def test_po_entries_of_every_kind(tmp_path):
    more = """
        msgctxt "money"\nmsgid "bank"\nmsgstr "Bank"\n
        msgctxt "river"\nmsgid "bank"\nmsgstr "Ufer"\n
        msgid "%d owl"\nmsgid_plural "%d owls"\nmsgstr[0] "%d Eule"\nmsgstr[1] "%d "\n"Eulen"\n
        #, fuzzy\nmsgid "Cat"\nmsgstr "Kater"\n
        #~ msgid "Hen"\n#~ msgstr "Huhn"\n"""
    write_files(tmp_path, {"a.po": po("de_DE", SLEEPS, ("Fox", ""), more=more)})
    expected = [("bank", "Bank"), ("bank", "Ufer"), ("%d owl", "%d Eule"), ("%d owls", "%d Eulen")]
    assert pairs_in(tmp_path) == [SLEEPS, *(Pair(*row) for row in expected)]
    reasons = ("it is not translated yet", "it is marked as fuzzy", "it is marked as obsolete")
    assert counted(tmp_path, "left_out") == dict.fromkeys(reasons, 1)


def test_plural_forms_are_those_that_gettext_chooses(tmp_path):
    rule = "Plural-Forms: nplurals=4; plural=n==0 ? 0 : n==1 ? 1 : n==2 ? 2 : 3;\\n"
    forms = "".join(f'msgstr[{n}] "form {n}"\n' for n in range(4))
    content = po("ar", header=rule, more=f'msgid "an owl"\nmsgid_plural "many owls"\n{forms}')
    catalog = gettext.GNUTranslations(io.BytesIO(polib.pofile(content).to_binary()))
    write_files(tmp_path, {"ar.po": content})
    expected = [catalog.ngettext("an owl", "many owls", n) for n in (1, 5)]
    assert [pair.target for pair in pairs_in(tmp_path, target="ar")] == expected == ["form 1", "form 3"]
    assert counted(tmp_path, "left_out", target="ar").total() == 2


TEXTS = st.text(st.sampled_from('a "\\\n\t#&<ß\u2028\x85'), max_size=8).map("A {} z".format)


@given(st.lists(st.builds(Pair, TEXTS, TEXTS, st.just(())), min_size=1, max_size=4))
def test_no_character_is_lost_from_po_or_xliff(tmp_path_factory, pairs):
    files = {
        "a.po": po("de", *([polib.escape(text) for text in pair[:2]] for pair in pairs)),
        "b.xlf": xliff(trans_units(*([escape(text) for text in pair[:2]] for pair in pairs))),
    }
    folder = write_files(tmp_path_factory.mktemp("any"), files)
    assert pairs_in(folder / "a.po") == pairs_in(folder / "b.xlf") == pairs


KEYED = {
    side: list(zip(("owl.sleeps", "dog.barks"), text.splitlines(), strict=True))
    for side, text in [("en", EN), ("de", DE)]
}
FRENCH = [(SLEEPS.source, "Le hibou dort."), (BARKS.source, "Le chien aboie.")]
LATIN_2 = "Content-Type: text/plain; charset=ISO-8859-2\\n"
SAVED = {
    "po among others": {"de.po": po("de", SLEEPS, BARKS), "fr.po": po("fr", *FRENCH), "a.pot": po("")},
    "po in gettext's folders": {
        "locale/de_DE/LC_MESSAGES/a.po": po("", SLEEPS, BARKS),
        "locale/fr/LC_MESSAGES/a.po": po("", *FRENCH),
    },
    "po with keys": {"de.po": po("de", *KEYED["de"][::-1], ("cat.purrs", "Miau")), "en.po": po("en", *KEYED["en"])},
    "po beside an empty English one": {"de.po": po("de", SLEEPS, BARKS), "en.po": po("en", (SLEEPS.source, ""))},
    "po in its stated charset": {"a.po": po("de", SLEEPS, BARKS, header=LATIN_2).encode("iso-8859-2")},
    "po converted by an editor": {"a.po": po("de", SLEEPS, BARKS, header=LATIN_2).replace("\n", "\r\n")},
    "po in utf-16": {"a.po": po("de", SLEEPS, BARKS).encode("utf-16")},
    "xliff beside its template": {
        "a.de.xlf": xliff(trans_units(SLEEPS, BARKS), 'source-language="en"'),
        "a.fr.xlf": xliff(trans_units(*FRENCH), 'source-language="en"'),
        "a.xlf": xliff(trans_units((SLEEPS.source, "")), 'source-language="en"'),
    },
    "xliff with keys": {f"a.{side}.xlf": xliff(trans_units(*KEYED[side]), 'source-language="en"') for side in KEYED},
    "xliff named for both": {"a_en-US_de-DE.xliff": xliff(trans_units(SLEEPS, BARKS))},
    "xliff named xml": {"a.xml": xliff(trans_units(SLEEPS, BARKS))},
    "ntrex": {
        "NTREX-128/newstest2019-ref.deu.txt": DE,
        "NTREX-128/newstest2019-src.eng.txt": EN,
        "NTREX-128/newstest2019-ref.eng-GB.txt": EN.upper(),
        "NTREX-128/newstest2019-ref.eng-IN.txt": EN.lower(),
        "LANGUAGES.tsv": "deu\tGerman\n",
    },
    "src and ref": {"a.src": EN, "a.ref": DE},
    "beside subtitles": {"a.en": EN, "a.de": DE, "b.en.srt": "1\n", "b.de.srt": "1\n"},
}


@pytest.mark.parametrize("form", SAVED)
def test_a_folder_or_one_of_its_files(form, tmp_path):
    write_files(tmp_path, SAVED[form])
    assert sorted(pairs_in(tmp_path)) == sorted(pairs_in(tmp_path / next(iter(SAVED[form])))) == [BARKS, SLEEPS]


def test_two_translations_of_one_original_are_paired_and_never_with_it(tmp_path):
    write_files(tmp_path, {"de.po": po("de", SLEEPS, BARKS), "fr.po": po("fr", FRENCH[0], (BARKS.source, ""))})
    assert pairs_in(tmp_path, source="fr") == [Pair("Le hibou dort.", SLEEPS.target)]
    assert counted(tmp_path, "left_out", source="fr") == {"it is not translated yet": 1}


@pytest.mark.parametrize(
    "names",
    [
        "test.en test.de0 test.de1",
        "test.en test.de test.de2",
        "test.en test.de.2 test.de.10",
        "test.en test.ref0 test.ref1",
        "test.src test.refA test.refB",
        "test.en test.ref1.de test.ref2.de",
        "test.en test.de.ref0 test.de.ref1",
        "source.txt reference1.txt reference2.txt",
        "test-src.eng.txt test-ref.deu.txt test-ref-2.deu.txt",
        "sources/test.en-de.src.en references/test.en-de.ref.A.de references/test.en-de.ref.B.de",
    ],
)
def test_numbered_references(names, tmp_path):
    write_files(tmp_path, dict(zip(names.split(), (EN, DE, OTHER_DE), strict=True)))
    assert pairs_in(tmp_path) == WITH_TWO_REFERENCES


def test_numbered_shards_are_no_references(tmp_path):
    write_files(tmp_path, {"train.en.0": EN, "train.de.0": DE, "train.en.1": EN.upper(), "train.de.1": OTHER_DE})
    corpus = read(tmp_path, splits={"train": "train*"})
    assert sizes(corpus) == [4, 0, 0]
    assert not any(pair.others for pair in corpus.splits["train"])


def test_wmts_xml_has_references_and_systems_outputs(tmp_path):
    def version(name, language, *texts):
        segments = "".join(f'<seg id="{number}">{text}</seg>' for number, text in texts)
        return f'<{name} lang="{language}"><p>{segments}</p></{name}>'

    documents = [
        version("hyp", "de", (1, "Falsch."))
        + version("src", "en", (1, pair.source), (2, "Alone."))
        + "".join(version("ref", "de", (1, text)) for text in pair.references)
        for pair in WITH_TWO_REFERENCES
    ]
    content = "".join(f"<doc>{document}</doc>" for document in documents)
    write_files(tmp_path, {"wmttest2023.en-de.xml": f"<dataset><collection>{content}</collection></dataset>"})
    assert pairs_in(tmp_path) == WITH_TWO_REFERENCES
    assert counted(tmp_path, "left_out") == {"its unit has no text in de": 2}


def test_sgml_with_several_translators_and_segments_that_share_or_span_lines(tmp_path):
    def document(translator, text):
        segments = "".join(f"<SEG id={n}>\n{line}\n</SEG>" for n, line in enumerate(text.splitlines()))
        return f"<DOC docid='a' sysid=\"{translator}\">\n<p>{segments}</p></DOC>\n"

    files = {"a-src.en.sgm": document("", EN), "a-ref.de.sgm": document("A", DE) + document("B", OTHER_DE)}
    assert pairs_in(write_files(tmp_path, files)) == WITH_TWO_REFERENCES


def test_tag_lines_and_added_full_stops_are_counted(tmp_path):
    write_files(tmp_path, {"tags/a.tags.en": f"<url>u</url>\n{EN}", "tags/a.tags.de": f"<url>u</url>\n{DE}"})
    write_files(tmp_path, {"cnn/a.story": "It sat.\n@highlight\nSits", "cnn/b.story": "It ran.\n@highlight\nRuns."})
    assert counted(tmp_path / "tags", "left_out") == {"it is a talk's tag line, such as <url> or <title>": 1}
    assert counted(tmp_path / "cnn", "changed", source=None, target=None).total() == 1


def test_a_side_may_have_the_suffix_of_a_resource_file(tmp_path):
    write_files(tmp_path, {"a.en": "Peace\n", "a.arb": "سلام\n"})
    assert pairs_in(tmp_path, target="ar") == [Pair("Peace", "سلام")]


CUES = "1\n00:00:01,000 --> 00:00:02,000\nHello.\n"
REFUSED = {
    r"a \.srt file holds subtitles.*TMX or CSV": {"a.en.srt": CUES, "a.de.srt": CUES},
    r"a \.vtt file holds subtitles": {"en/a.VTT": CUES, "de/a.VTT": CUES},
    r"a\.en\.txt holds subtitles": {"a.en.txt": CUES, "a.de.txt": CUES},
    r"a \.properties file is a resource file.*XLIFF": {"a_en.properties": "k=a\n", "a_de.properties": "k=b\n"},
    r"a \.strings file is a resource file": {"en.lproj/a.strings": '"k" = "a";', "de.lproj/a.strings": '"k" = "b";'},
    r"a\.en is a resource file": {"a.en": "menu.open=Open\n", "a.de": "menu.open=Öffnen\n"},
    r"de\.po translates keys, such as 'owl.sleeps'": {"de.po": po("de", *KEYED["de"])},
    r"de\.po is named for de, and says that it translates into en": {"de.po": po("en", SLEEPS)},
    r"a\.po, line 5: this is not valid PO": {"a.po": po("de", SLEEPS).rstrip('"\n')},
    r"a\.po, line 4: this is not valid PO": {"a.po": po("de", more="Hello\n")},
    r"a\.po gives no pair.*not translated": {"a.po": po("de", ("An owl", ""))},
    r"a\.xlf has no text in de.*en, fr": {
        "a.xlf": xliff(trans_units(*FRENCH), 'source-language="en" target-language="fr"')
    },
    r"a\.xlf is not well-formed": {"a.xlf": xliff(trans_units(SLEEPS))[:-9]},
    r"a\.xlf declares XML entities": {"a.xlf": '<!DOCTYPE xliff [<!ENTITY a "b">]>' + xliff(trans_units(SLEEPS))},
    r"a\.xml declares XML entities": {"a.xml": '<!DOCTYPE dataset [<!ENTITY a "b">]><dataset/>'},
    r"a\.en has 2 lines and .*a\.de1 has 1": {"a.en": EN, "a.de0": DE, "a.de1": "Eule\n"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_gives_no_sentence_pairs_is_refused_with_its_cause(message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(write_files(tmp_path, REFUSED[message]))
