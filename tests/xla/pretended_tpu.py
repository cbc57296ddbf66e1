"""Opens a TPU on a pretended host, and prints what came of it as JSON.

python pretended_tpu.py FOLDER WORKERS

FOLDER stands in for the PCI bus, and XLA's CPU device for libtpu. torch-xla and raybench otherwise take the branches
that they take on a TPU. `TPU_SKIP_MDS_QUERY` must be set, so that no metadata server is asked.
"""

import glob
import json
import os
import sys

import torch

from raybench.errors import BadSpec
from raybench.spec.resources import Resources
from raybench.training import accelerators


def open_and_compute(workers):
    count = accelerators.count("tpu")
    os.environ["PJRT_DEVICE"] = "CPU"  # only now, when raybench has seen that it is not set
    accelerator = accelerators.open_accelerator("tpu", Resources(workers=workers))
    rows = accelerator.mesh.shard_rows(torch.arange(32.0).reshape(8, 4))
    [total] = accelerator.mesh.to_host(rows.sum())
    return {"count": count, "described": accelerator.describe(), "total": total.item(), "environment": dict(os.environ)}


if __name__ == "__main__":
    assert os.environ["TPU_SKIP_MDS_QUERY"]
    real_glob = glob.glob
    glob.glob = lambda pattern, **options: real_glob(pattern.replace("/sys/bus/pci/devices", sys.argv[1]), **options)
    try:
        print(json.dumps(open_and_compute(int(sys.argv[2]))))
    except BadSpec as error:
        print(json.dumps({"refused": str(error)}))
