"""The few things that raybench asks of MLflow's client."""

import time
from collections.abc import Iterable, Iterator, Mapping

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from raybench.tracking import names

Point = tuple[str, float, int]  # name, value, step


def find(client: MlflowClient, experiment: str, tags: Mapping[str, str]) -> Iterator[Run]:
    """The runs with these tags. The values are raybench's own ids and words, never a user's text."""
    assert all(value.replace(" ", "").isalnum() for value in tags.values())
    wanted, token = " and ".join(f"tags.`{name}` = '{value}'" for name, value in tags.items()), None
    while True:
        page = client.search_runs([experiment], wanted, page_token=token)
        yield from page
        if not (token := page.token):
            return


def log(
    client: MlflowClient,
    run_id: str,
    points: Iterable[Point] = (),
    params: Mapping[str, object] | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    now = int(time.time() * 1000)
    client.log_batch(
        run_id,
        [Metric(names.key(name), value, now, step) for name, value, step in points],
        [Param(names.key(name), str(value)) for name, value in (params or {}).items()],
        [RunTag(names.key(name), value) for name, value in (tags or {}).items()],
    )
