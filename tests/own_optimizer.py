"""A user's optimizer and the module that it imports, for the tests to write into a folder."""

SIGN = """
import torch
from sign_rule import direction


class Signum(torch.optim.Optimizer):
    def __init__(self, params, lr, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                average = self.state[p].setdefault("average", torch.zeros_like(p))
                p -= group["lr"] * direction(average.lerp_(p.grad, 1 - group["momentum"]))


class Forgetful(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 1 / self.count
        super().step()
"""


def write_signum(folder):
    """Returns its entry for a spec."""
    folder.mkdir(exist_ok=True)
    (folder / "sign.py").write_text(SIGN)
    (folder / "sign_rule.py").write_text("def direction(average):\n    return average.sign()\n")
    space = {"lr": {"log": [1e-3, 1e-1]}, "momentum": {"linear": [0.5, 0.9]}}
    return {"name": "signum", "class": f"{folder / 'sign.py'}:Signum", "space": space}
