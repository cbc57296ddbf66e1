"""Trains on TPUs, through torch-xla. Importing this claims no chip."""

import logging
import os

from raybench.errors import INSTALL_TPU, BadSpec, first_line


class _TorchXlaMissing(BadSpec, ImportError):
    """torch-xla is not installed. `count` catches it as an ImportError, and a user sees it as a BadSpec."""


# On finding no TPU, torch-xla would set PJRT_DEVICE=CPU, which is how a user asks for XLA without one.
os.environ.setdefault("PJRT_SELECT_DEFAULT_DEVICE", "0")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # errors only: every sharded program warns of a deprecation in XLA
os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")  # on a TPU, torch-xla would turn it on
_handlers = list(logging.root.handlers)
try:
    import torch_xla  # noqa: F401
except ImportError as error:
    raise _TorchXlaMissing("resources.device", f"tpu needs torch-xla ({error}). {INSTALL_TPU}") from None
except (OSError, TypeError) as error:  # on a TPU it asks the metadata server for the type, or else reads a variable
    raise BadSpec(
        "resources.device",
        f"torch-xla can't find out which TPU this is ({first_line(error)}). Set TPU_SKIP_MDS_QUERY=1 and "
        "TPU_ACCELERATOR_TYPE, such as v4-8, or use resources.device=cpu.",
    ) from None
logging.root.handlers[:] = _handlers  # it adds one, which would print each of our messages a second time

from raybench.training.accelerators.xla.accelerator import Xla  # noqa: E402

__all__ = ["Xla"]
