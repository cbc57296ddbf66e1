"""A metric for the `evaluate` library: how far the outputs' lengths are from the references'."""

import datasets
import evaluate


class LengthGap(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("string"), "references": datasets.Value("string")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references, power=1):
        gaps = [abs(len(one) - len(other)) ** power for one, other in zip(predictions, references, strict=True)]
        return {"length_gap": sum(gaps) / len(gaps), "gaps": gaps, "examples": len(gaps)}
