"""The registry of named corpora: where each is downloaded from, and its default sides."""

from collections.abc import Callable
from dataclasses import dataclass, field

from raybench.corpora import grammar
from raybench.corpora.downloads import Download
from raybench.corpora.hub import Hub
from raybench.corpora.parts import Part
from raybench.spec.data import SYNTHETIC

Origin = Hub | list[Download] | Callable[[], list[Part]]


@dataclass(frozen=True)
class NamedCorpus:
    """An entry of the registry."""

    about: str
    sides: tuple[str, str]  # the default direction
    origins: dict[str, Origin]  # by the language that is paired with English. The key "" serves every direction
    prefer: tuple[str, ...] = ()  # patterns that choose among a local copy's files, where several could be a split
    # The makers' counts of train, validation and test pairs, by origin. They price a corpus before it is downloaded.
    sizes: dict[str, tuple[int, int, int]] = field(default_factory=dict)


def _github(repository: str, path: str, sha256: str | None = None, commit: str = "HEAD") -> Download:
    return Download(f"https://raw.githubusercontent.com/{repository}/{commit}/{path}", sha256)


_SAMSUM = Download(
    "https://arxiv.org/src/1911.12237v2/anc/corpus.7z",
    "a97674c66726f66b98a08ca5e8868fb8af9d4843f2b05c4f839bc5cfe91e8899",
)
_FLORES = Download(
    "https://dl.fbaipublicfiles.com/nllb/flores200_dataset.tar.gz",
    "b8b0b76783024b85797e5cc75064eb83fc5288b41e9654dabc7be6ae944011f6",
)
_IWSLT2017: dict[str, Origin] = {
    **{to: [_github("hlt-mt/WIT3", f"archive/2017-01-trnted/texts/en/{to}/en-{to}.tgz")] for to in ("de", "fr")},
    "ro": [
        Download(
            "https://huggingface.co/datasets/IWSLT/iwslt2017/resolve/main/"
            "data/2017-01-trnmted/texts/DeEnItNlRo/DeEnItNlRo/DeEnItNlRo-DeEnItNlRo.zip"
        )
    ],
}
_IWSLT15 = [_github("stefan-it/nmt-en-vi", f"data/{part}-en-vi.tgz") for part in ("train", "dev-2012", "test-2013")]
_MULTI30K_SUMS = {
    "raw/train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "raw/train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "raw/val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "raw/val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "raw/test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "raw/test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "tok/test_2016_flickr.lc.norm.tok.de": "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
    "tok/test_2016_flickr.lc.norm.tok.en": "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
    "tok/train.lc.norm.tok.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
    "tok/train.lc.norm.tok.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
    "tok/val.lc.norm.tok.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
    "tok/val.lc.norm.tok.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
}


def _multi30k(about: str, form: str) -> NamedCorpus:
    downloads = [
        _github("multi30k/dataset", f"data/task1/{name}", sha256, "a3d2e0d26b56f3846f66a952536ffed4e401d05a")
        for name, sha256 in _MULTI30K_SUMS.items()
        if name.startswith(form)
    ]
    prefer = ("*task1/*", f"*{form}/*", "*test_2016_flickr*")
    return NamedCorpus(about, ("de", "en"), {"de": downloads}, prefer, {"de": (29_000, 1014, 1000)})


CORPORA: dict[str, NamedCorpus] = {
    SYNTHETIC: NamedCorpus("Synthetic sentences from a small grammar. Built in", ("en", "de"), {"de": grammar.parts}),
    "cnn_dailymail": NamedCorpus(
        "News and its highlights (Hermann et al. 2015; See et al. 2017)",
        ("article", "highlights"),
        {"": Hub("abisee/cnn_dailymail", "3.0.0")},
        sizes={"": (287_113, 13_368, 11_490)},
    ),
    "xsum": NamedCorpus(
        "BBC news in one sentence (Narayan et al. 2018)",
        ("document", "summary"),
        {"": Hub("EdinburghNLP/xsum")},
        sizes={"": (204_045, 11_332, 11_334)},
    ),
    "samsum": NamedCorpus(
        "Chats and their summaries (Gliwa et al. 2019)",
        ("dialogue", "summary"),
        {"": [_SAMSUM]},
        sizes={"": (14_732, 818, 819)},
    ),
    "flores200": NamedCorpus(
        "2,009 sentences in 200 languages (NLLB Team et al. 2022)",
        ("en", "de"),
        {"": [_FLORES]},
        sizes={"": (1607, 201, 201)},  # as a seed cuts it
    ),
    "iwslt2017": NamedCorpus(
        "TED talks: English with de, fr or ro (Cettolo et al. 2017)",
        ("en", "de"),
        _IWSLT2017,
        ("*en-??/*",),
        {"de": (206_112, 888, 8079), "fr": (232_825, 890, 8597), "ro": (220_538, 914, 1678)},
    ),
    "iwslt15": NamedCorpus(
        "TED talks, tokenized: English with vi (Luong and Manning 2015)",
        ("en", "vi"),
        {"vi": _IWSLT15},
        sizes={"vi": (133_317, 1553, 1268)},
    ),
    "wmt16": NamedCorpus(
        "4.5 million pairs: English with de (Bojar et al. 2016)",
        ("de", "en"),
        {"de": Hub("wmt/wmt16", "de-en")},
        sizes={"de": (4_548_885, 2169, 2999)},
    ),
    "multi30k": _multi30k("Image captions: English with de (Elliott et al. 2016)", "raw"),
    "multi30k-tokenized": _multi30k("The same, in lower case and tokenized", "tok"),
}


def look_up(name: str | None) -> NamedCorpus | None:
    """Returns the corpus of that name, if any. A name may go on after a hyphen, as in `multi30k-en-de`."""
    return CORPORA.get(_key(name))


def suffix_of(name: str | None) -> list[str]:
    """Returns the words that follow a named corpus's own name, such as `en` and `de`."""
    key = _key(name)
    return str(name).lower().removeprefix(key).split("-")[1:] if key else []


def _key(name: str | None) -> str:
    return max((key for key in CORPORA if f"{name}-".lower().startswith(f"{key}-")), key=len, default="")
