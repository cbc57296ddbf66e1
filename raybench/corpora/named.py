"""The corpora that are known by name: where each comes from, and what the spec needn't say."""

from collections.abc import Callable
from dataclasses import dataclass

from raybench.corpora import grammar
from raybench.corpora.downloads import Download
from raybench.corpora.hub import Hub
from raybench.corpora.parts import Part
from raybench.spec.data import SYNTHETIC

Origin = Hub | list[Download] | Callable[[], list[Part]]


@dataclass(frozen=True)
class Named:
    about: str
    sides: tuple[str, str]  # the default direction
    origins: dict[str, Origin]  # by the language that goes with English, in either direction. "" serves every one
    prefer: tuple[str, ...] = ()  # patterns that choose among a local copy's files, where several could be a split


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
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
}
_MULTI30K = [
    _github("multi30k/dataset", f"data/task1/raw/{name}", sha256, "a3d2e0d26b56f3846f66a952536ffed4e401d05a")
    for name, sha256 in _MULTI30K_SUMS.items()
]

CORPORA: dict[str, Named] = {
    SYNTHETIC: Named("Synthetic sentences from a small grammar. Built in", ("en", "de"), {"de": grammar.parts}),
    "cnn_dailymail": Named(
        "News and its highlights (Hermann et al. 2015; See et al. 2017)",
        ("article", "highlights"),
        {"": Hub("abisee/cnn_dailymail", "3.0.0")},
    ),
    "xsum": Named(
        "BBC news in one sentence (Narayan et al. 2018)", ("document", "summary"), {"": Hub("EdinburghNLP/xsum")}
    ),
    "samsum": Named("Chats and their summaries (Gliwa et al. 2019)", ("dialogue", "summary"), {"": [_SAMSUM]}),
    "flores200": Named("2,009 sentences in 200 languages (NLLB Team et al. 2022)", ("en", "de"), {"": [_FLORES]}),
    "iwslt2017": Named(
        "TED talks: English with de, fr or ro (Cettolo et al. 2017)", ("en", "de"), _IWSLT2017, ("*en-??/*",)
    ),
    "iwslt15": Named("TED talks, tokenized: English with vi (Luong and Manning 2015)", ("en", "vi"), {"vi": _IWSLT15}),
    "wmt16": Named(
        "4.5 million pairs: English with de (Bojar et al. 2016)", ("de", "en"), {"de": Hub("wmt/wmt16", "de-en")}
    ),
    "multi30k": Named(
        "Image captions: English with de (Elliott et al. 2016)",
        ("de", "en"),
        {"de": _MULTI30K},
        ("*task1/*", "*raw/*", "*test_2016_flickr*"),
    ),
}


def look_up(name: str | None) -> Named | None:
    """A name may go on after a hyphen, so that `multi30k-de-en` and `multi30k-en-de` can be in one experiment."""
    return next((row for key, row in CORPORA.items() if f"{name}-".lower().startswith(f"{key}-")), None)
