"""Loads datasets of the Hugging Face hub. `datasets` fetches their data files, and runs none of their code."""

from pathlib import Path
from typing import NamedTuple

from raybench.corpora import files
from raybench.corpora.formats import columnar
from raybench.corpora.parts import Part
from raybench.errors import BadInput


class Hub(NamedTuple):
    """A dataset on the hub. Its name has the form `owner/name`."""

    name: str
    config: str | None = None
    revision: str | None = None


def is_cached(hub: Hub) -> bool:
    import datasets
    from datasets.naming import camelcase_to_snakecase

    *owner, name = hub.name.split("/")
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "___".join([*owner, camelcase_to_snakecase(name)])
    return any(folder.glob(f"{hub.config or '*'}/*/*/dataset_info.json"))


def parts(hub: Hub) -> list[Part]:
    """Returns a part for each of the dataset's splits, after downloading it if need be."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(hub.name, hub.config, revision=hub.revision)
        # pandas would take "NA" and "null" for missing values.
        options = {"keep_default_na": False, "na_values": [""]} if builder.name == "csv" else {}
        loaded = datasets.load_dataset(hub.name, hub.config, revision=hub.revision, **options)
    except Exception as error:  # three libraries raise here, and their errors have no common base
        cause = " ".join(str(error).split("\n")[:2]).split("Example of usage")[0].strip().rstrip(".")
        remedy = "Set data.config, or get" if "config" in cause.lower() else "Get"
        raise BadInput(
            f"can't load the dataset {hub.name}: {cause}. {remedy} its data files from "
            f"https://huggingface.co/datasets/{hub.name}, put them in a folder, and give that folder as data.path."
        ) from None
    return [
        files.table_part(str(split), [Path(file["filename"]) for file in table.cache_files], columnar.records)
        for split, table in loaded.items()
    ]
