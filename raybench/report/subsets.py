"""Says which of a corpus's pairs an experiment used, for the captions of its tables."""

from raybench.report.text import listed
from raybench.results.rows import Start


def subset_of(start: Start, dataset: str) -> str:
    """Says which pairs were used, as in `8 of the 819 test pairs`. It is empty for the corpus's own splits."""
    summary = start.data.get(dataset)
    if summary is None:
        return _subset_in_spec(start, dataset)
    phrases = []
    for split, size in summary.splits.items():
        count = f"{size.used:,} of the {size.available:,}" if size.used < size.available else f"{size.used:,}"
        if size.cut_from_train and split == "test":
            phrases.append(f"{count} test pairs cut from train")
        elif size.used < size.available:
            phrases.append(f"{count} {split} pairs")
    return listed(phrases)


def _subset_in_spec(start: Start, dataset: str) -> str:
    """Describes the subset by the spec's limits, since a journal of format 1 has no counts of pairs."""
    limits = {data["name"]: data["limit"] for data in start.spec["data"]}
    limit = limits.get(dataset, {})
    limited_splits = [split for split in ("train", "validation", "test") if limit.get(split)]
    phrases = [f"at most {limit[split]:,} {split} pairs" for split in limited_splits]
    if limit.get("characters"):
        phrases.append(f"pairs of at most {limit['characters']:,} characters a side")
    return listed(phrases)
