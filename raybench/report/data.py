"""What a report says of the data: which of its pairs were used, and what was found in them."""

from raybench.report.text import listed
from raybench.results.rows import Start


def subset_of(start: Start, dataset: str) -> str:
    """Names the pairs that were used, as in `8 of the 819 test pairs`. Empty if those are the corpus's own splits."""
    summary = start.data.get(dataset)
    if summary is None:
        return _subset_in_spec(start, dataset)
    parts = []
    for split, size in summary.splits.items():
        count = f"{size.used:,} of the {size.available:,}" if size.used < size.available else f"{size.used:,}"
        if size.cut_from_train and split == "test":
            parts.append(f"{count} test pairs cut from train")
        elif size.used < size.available:
            parts.append(f"{count} {split} pairs")
    return listed(parts)


def _subset_in_spec(start: Start, dataset: str) -> str:
    """A journal of format 1 has the limits, and no counts."""
    limit: dict[str, int | None] = next((data["limit"] for data in start.spec["data"] if data["name"] == dataset), {})
    parts = [f"at most {limit[split]:,} {split} pairs" for split in ("train", "validation", "test") if limit.get(split)]
    if limit.get("characters"):
        parts.append(f"pairs of at most {limit['characters']:,} characters a side")
    return listed(parts)


def findings(start: Start) -> list[str]:
    return [f"{dataset}: {finding}" for dataset, summary in start.data.items() for finding in summary.findings]
